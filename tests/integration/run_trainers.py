"""Runs the trainers' scenarios, or those that it is given, each in a folder of its name.

Importing the trainers takes longer than a scenario, so the ranks are forks of this process. It
builds no model and no optimizer, so they inherit nothing of an earlier run.
"""

import gc
import importlib
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing as mp
from integration.trainer_scenarios import SCENARIOS

SLOW_IMPORTS = [
    "deepspeed", "sentence_transformers", "transformers.models.llama.modeling_llama",
    "transformers.trainer", "trl.trainer.dpo_trainer",
]  # fmt: skip


def on_rank(rank, ranks, folder, number, function):
    os.chdir(folder)
    if ranks > 1:
        for scope in ("", "LOCAL_"):
            os.environ.update({f"{scope}RANK": str(rank), f"{scope}WORLD_SIZE": str(ranks)})
        store = (folder / f"store_{number}").as_uri()
        dist.init_process_group("gloo", store, timedelta(seconds=120), ranks, rank)
    function()
    if ranks > 1:
        dist.barrier()


if __name__ == "__main__":
    for module in SLOW_IMPORTS:
        importlib.import_module(module)
    gc.freeze()  # or each rank's collector would copy all that they made
    for name in sys.argv[1:] or SCENARIOS:
        (ranks, functions), folder = SCENARIOS[name], Path(name).absolute()
        folder.mkdir()
        try:
            for numbered in enumerate(functions):
                mp.start_processes(on_rank, (ranks, folder, *numbered), ranks, start_method="fork")
            outcome = "passed"
        except (mp.ProcessRaisedException, mp.ProcessExitedException) as error:
            outcome = str(error)
        (folder / "outcome").write_text(outcome)
