"""Fine-tunes distilgpt2 with transformers' Trainer. Run it again, and it resumes."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
from kernels import get_kernel
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from .gpt import language_reference

optim = get_kernel("org/fused-optim", version=1)


def make_trainer(
    output: Path, steps: int, ours: bool = True, model: str = "distilbert/distilgpt2"
) -> Any:
    tokens = AutoTokenizer.from_pretrained(model)(
        language_reference()[:100_000].decode(errors="ignore"), verbose=False
    )["input_ids"]
    rows = torch.tensor(tokens[: len(tokens) // 32 * 32]).view(-1, 32)
    args = TrainingArguments(
        str(output),
        max_steps=steps,
        save_steps=max(steps // 2, 1),
        logging_steps=1,
        per_device_train_batch_size=2,
        learning_rate=5e-5,
        weight_decay=0.1,
        report_to="none",
    )
    return Trainer(
        AutoModelForCausalLM.from_pretrained(model),
        args,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        optimizer_cls_and_kwargs=optim.for_trainer(args) if ours else None,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--output", type=Path, default=Path("out/finetune"))
    parser.add_argument("--torch", action="store_true", help="use torch's AdamW, to compare")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    trainer = make_trainer(args.output, args.steps, not args.torch, args.model)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(str(args.output)))


if __name__ == "__main__":
    main()
