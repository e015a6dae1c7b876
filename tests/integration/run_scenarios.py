"""What every rank runs: the scenarios for its number of ranks, or those that it is given."""

import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from integration import backward_scenarios, checkpoint_scenarios, muon_scenarios, step_scenarios  # noqa: F401
from integration.ranks import DEVICE, SCENARIOS

if __name__ == "__main__":
    backend = "cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=120))
    for scenario in SCENARIOS[dist.get_world_size()]:
        if scenario.__name__ in sys.argv or not sys.argv[1:]:
            torch.manual_seed(0)
            scenario()
            dist.barrier()
            if dist.get_rank() == 0:
                print("passed", scenario.__name__, flush=True)
    dist.destroy_process_group()
    time.sleep(0.5)  # see the end of examples/fsdp.py
