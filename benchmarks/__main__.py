"""Times whole optimizer steps beside their peers, and against the memory's bandwidth."""

from __future__ import annotations

import argparse
import json
import platform
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import torch
from kernels import get_local_kernel
from tqdm import tqdm

from . import timing
from .cases import CAUTION, CAUTIOUS_DECAY, NORMUON, Case, all_cases, is_quick
from .ours import checked_step, optim, plain_step
from .peers import Contender, peers_for
from .report import Row, table, write_report
from .training import measure_sdxl_lora, measure_training
from .workloads import masks

_FIRST_STEP = """
import time, torch
param = torch.ones(1000, device="{device}")
param.grad = torch.zeros_like(param)
start = time.perf_counter()
from kernels import get_kernel
get_kernel("org/fused-optim", version=1).AdamW([param]).step()
param[0].item()
print(time.perf_counter() - start)
"""


def fits(case: Case, contender: Contender, device: str) -> bool:
    # Peers may need room for temporaries as large as their state.
    room = 1.1 if contender.name in ("ours", "baseline", "torch fused") else 2
    return case.elements * case.bytes_held * room < timing.free_bytes(device)


def measure(
    case: Case, ours: Contender, peers: list[Contender], device: str, rounds: timing.Rounds
) -> Iterator[tuple[Contender, Row]]:
    """Each peer takes turns with ours. Our row has the times of all those rounds."""
    if not fits(case, ours, device):
        yield ours, {"missing": "needs more memory"}
        return
    our_step, our_times = ours.make(case.make_params(device)), timing.Times([], [])

    def row_of(contender: Contender, step: timing.Step, times: timing.Times) -> Row:
        row: Row = {"ms": statistics.median(times.wall)}
        row["gb_per_s"] = case.floor_bytes / row["ms"] / 1e6
        row["extra_mib"] = timing.extra_bytes(step, device) / 2**20
        if device == "cuda":
            row["host_ms"] = statistics.median(times.host)
            if contender.capturable:
                row["replay_ms"] = timing.replay_ms(step, rounds)
        return row

    def beside_ours(peer: Contender) -> Row:
        if not fits(case, peer, device):
            return {"missing": "needs more memory"}
        try:
            step = peer.make(case.make_params(device))
        except ImportError as error:
            return {"missing": str(error)}
        own, theirs = timing.in_alternation([our_step, step], device, rounds)
        our_times.wall.extend(own.wall)
        our_times.host.extend(own.host)
        return {**row_of(peer, step, theirs), **timing.ratio_of(theirs, own)}

    rows = [(peer, beside_ours(peer)) for peer in peers]
    times = our_times if our_times.wall else timing.in_alternation([our_step], device, rounds)[0]
    yield from [(ours, row_of(ours, our_step, times)), *rows]


def count_launches(case: Case, contender: Contender) -> int:
    step = contender.make(case.make_params("cuda"))
    step()
    return timing.launches(step)


def measure_cases(
    cases: list[Case], args: argparse.Namespace, rounds: timing.Rounds, bandwidth: float
) -> Iterator[Row]:
    timed, baseline = [], args.baseline and get_local_kernel(args.baseline)
    for case in (progress := tqdm(cases, desc="timing")):
        progress.set_postfix_str(case.name)
        ours = Contender("ours", partial(checked_step, optim, case), capturable=True)
        peers = [] if args.no_peers else list(peers_for(case, args.device))
        peers = peers[: 1 if args.quick or args.first_peer else None]
        if case.is_beside_our_plain_step:
            peers.append(Contender("ours, plain", partial(plain_step, case), capturable=True))
        is_new = case.variation in (CAUTION, CAUTIOUS_DECAY, NORMUON)
        if baseline and hasattr(baseline, case.rule) and not is_new:
            peers.insert(0, Contender("baseline", partial(checked_step, baseline, case), True))
        # A peer's step of Muon takes up to half a second.
        own_rounds = timing.Rounds(5, 3) if case.rule == "Muon" else rounds
        for contender, measured in measure(case, ours, peers, args.device, own_rounds):
            row: Row = {"section": case.section, "case": case.name, "optimizer": contender.name}
            row |= {"elements": case.elements, "tensors": len(case.shapes), **measured}
            if case.rule == "Muon":  # its products bound it, and not the memory
                row.pop("gb_per_s", None)
            elif "ms" in row:
                row["floor_share"] = row["gb_per_s"] * 1e9 / bandwidth
                timed.append((row, case, contender))
            yield row
    if not args.quick and re.search(args.only or "", "Training"):
        yield from measure_training(args.device, rounds)
        yield from measure_sdxl_lora(rounds) if args.device == "cuda" else ()
    # Last, because the profiler slows every later launch of the process.
    counts = args.device == "cuda" and not args.only
    for row, case, contender in tqdm(timed, desc="counting launches") if counts else ():
        row["launches"] = count_launches(case, contender)


def environment(device: str, bandwidth: float) -> dict[str, Any]:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    instructions = import_module(f"{optim.__name__}._native").cpu_instruction_set()
    model = models[0] if models else platform.machine()
    cpu = f"{model}, {torch.get_num_threads()} threads, {instructions}"
    installed = {d.name.replace("_", "-"): d.version for d in metadata.distributions()}
    names = (
        "kernels",
        "timm",
        "flashoptim",
        "torch-optimi",
        "gsplat",
        "bitsandbytes",
        "gram-newton-schulz",
    )
    first_step = subprocess.check_output([sys.executable, "-c", _FIRST_STEP.format(device=device)])
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else cpu,
        "host": cpu,
        "bandwidth": f"{bandwidth / 1e9:.1f} GB/s",
        "versions": ", ".join(
            [
                f"Python {platform.python_version()}",
                f"torch {torch.__version__}",
                *(f"{name} {installed[name]}" for name in names if name in installed),
            ]
        ),
        "import kernels, load and first step": f"{float(first_step):.2f} s",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--quick", action="store_true", help="a few cases, within a minute")
    parser.add_argument("--only", metavar="REGEX", help="the cases whose name matches, or Training")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--first-peer", action="store_true", help="one peer for each case")
    parser.add_argument("--baseline", type=Path, help="another build of ours to compare with")
    parser.add_argument("--mask", type=Path, help="real visibility masks, as .npy or .npz")
    parser.add_argument("--output", type=Path, default=Path("out"))
    args = parser.parse_args()

    cases = [
        case
        for case in all_cases(args.device, masks(args.mask))
        if (is_quick(case) or not args.quick) and re.search(args.only or "", case.name)
    ]
    rounds = timing.Rounds(3, 3) if args.quick and args.device == "cpu" else timing.Rounds()
    bandwidth = timing.bandwidth(args.device, rounds)
    rows: list[Row] = []
    results = {"environment": environment(args.device, bandwidth), "rows": rows}
    args.output.mkdir(parents=True, exist_ok=True)
    json_file = args.output / f"{args.device}.json"
    for row in measure_cases(cases, args, rounds, bandwidth):
        rows.append(row)
        json_file.write_text(json.dumps(results, indent=1))  # a run that is killed keeps its rows
    json_file.write_text(json.dumps(results, indent=1))  # with the launches
    write_report(json_file)
    print(f"{table(results)}\nSaved {json_file}, and a table and plots beside it")
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
