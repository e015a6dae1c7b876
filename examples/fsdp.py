"""FSDP2 with clipping and a distributed checkpoint. A second run resumes, on any number of ranks.

torchrun --standalone --nproc-per-node 2 -m examples.fsdp
"""

from __future__ import annotations

import argparse
import os
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from kernels import get_kernel
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from .gpt import GPT, as_rows, language_reference

optim = get_kernel("org/fused-optim", version=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--checkpoint", type=Path, default=Path("out/fsdp"))
    args = parser.parse_args()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (ranks,))

    torch.manual_seed(0)
    model = GPT(width=128, layers=2, heads=4, context=48)
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    optimizer = optim.AdamW(model.parameters(), lr=1e-3, max_grad_norm=1.0)

    def state(step: int) -> dict[str, Any]:
        return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer)), step=step)

    first = 0
    if (args.checkpoint / ".metadata").exists():
        saved = state(0)
        checkpoint.load(saved, checkpoint_id=args.checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        first = saved["step"]

    batches = as_rows(language_reference(), 48).split(8 * ranks)[:-1]
    for step in range(first, first + args.steps):
        loss = model(batches[step % len(batches)][rank::ranks].to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and (step + 1) % 10 == 0:
            print(f"step {step + 1}: loss {loss:.3f}, gradient norm {optimizer.grad_norm:.3f}")
    checkpoint.save(state(first + args.steps), checkpoint_id=args.checkpoint)
    dist.destroy_process_group()
    # gloo's threads abort the process if they free a tensor once Python has begun to exit.
    time.sleep(0.5)


if __name__ == "__main__":
    main()
