"""The work and the bytes of each rank in a step of Muon, from its schedule. It needs no ranks."""

from __future__ import annotations

from importlib import import_module

import torch

from .ours import optim
from .workloads import WORKLOADS

schedule, exchange = (
    import_module(f"{optim.__name__}._muon.{n}") for n in ("schedule", "exchange")
)
recipe_of = import_module(f"{optim.__name__}._muon.recipe").recipe_of


def costs(
    workload: str, ranks: int, rank: int, is_sharded: bool
) -> tuple[list[int], int, int, int]:
    """The operations in each wave, the collectives, the bytes that arrive, and the memory."""
    recipe = recipe_of(optim.Muon([torch.ones(1, 1)]).defaults, 0)
    team = schedule.Team(torch.device("cuda"), (exchange.Axis("", ranks, rank),), is_sharded)
    shapes, cut_dims = WORKLOADS[workload], (0,) if is_sharded else ()
    waves = schedule.schedule(
        tuple(schedule.Member(*own, recipe, team, cut_dims) for own in enumerate(shapes))
    )
    work = [
        sum(it.operations * len(own) for b in wave.batches for it, own in b.stacks)
        for wave in waves
    ]
    arriving = 0
    for hop in (hop for wave in waves for hop in wave.hops):
        if is_sharded:
            arriving += sum(sum(own) - own[rank] for own in (hop.received_sizes, hop.sent_sizes))
        else:
            arriving += hop.elements - hop.elements // ranks
    memory = 4 * max(wave.elements for wave in waves) + max(wave.scratch_bytes for wave in waves)
    return work, len(waves) * (1 + is_sharded), 2 * arriving, memory


def main() -> None:
    print(
        "| Model | Ranks | Collectives | GB received | TFLOP | of an even share | GiB of buffers |"
    )
    print("|---" * 7 + "|")
    for workload in ("llama1b matrices", "llama8b matrices"):
        for is_sharded in (True, False):
            for ranks in (8, 64):
                each = [costs(workload, ranks, rank, is_sharded) for rank in range(ranks)]
                works, collectives, arriving, memory = zip(*each)
                # Every wave lasts as long as its busiest rank.
                busiest, even = sum(map(max, zip(*works))), sum(map(sum, works)) / ranks
                print(
                    f"| {workload.split()[0]}, {'FSDP2' if is_sharded else 'DDP'} | {ranks} "
                    f"| {collectives[0]} | {max(arriving) / 1e9:.2f} | {busiest / 1e12:.2f} "
                    f"| {busiest / even:.2f}× | {max(memory) / 2**30:.2f} |"
                )


if __name__ == "__main__":
    main()
