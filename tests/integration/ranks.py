"""What the scenarios of every rank share. test_distributed.py sets the two variables."""

import os
from pathlib import Path

import torch.distributed as dist
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.utils._pytree import tree_map_only

DEVICE = os.environ.get("SCENARIO_DEVICE", "cpu")
FOLDER = Path(os.environ.get("SCENARIO_FOLDER", "."))
# For each number of ranks, in order. Those that save come before those that resume.
SCENARIOS = {2: [], 4: [], 1: []}


def on_ranks(*counts):
    def register(scenario):
        for count in counts:
            SCENARIOS[count].append(scenario)
        return scenario

    return register


def line():
    return init_device_mesh(DEVICE, (dist.get_world_size(),))


def square(names=("outer", "inner")):
    return init_device_mesh(DEVICE, (2, 2), mesh_dim_names=names)


def whole(values):
    return tree_map_only(DTensor, DTensor.full_tensor, values)


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value.detach().cpu())
    return values
