"""Fine-tunes all weights of a Hugging Face model that would not otherwise fit its GPU.

The state and the gradients are in host memory. The training loop is the usual one.
"""

from __future__ import annotations

import argparse
import time
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from kernels import get_kernel
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from .gpt import language_reference, warmup_and_cosine

optim = get_kernel("org/fused-optim", version=1)

# Models of these shapes are made with random weights, to see what fits without a download.
SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": {
        "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "llama-3-8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}  # fmt: skip


def load_model(name: str, device: str, recomputes: bool = True) -> Any:
    """In bfloat16. `recomputes` turns activation checkpointing on."""
    if name in SHAPES:
        heads: dict[str, Any] = {"num_attention_heads": 32, "num_key_value_heads": 8}
        config = LlamaConfig(vocab_size=128256, **heads, **SHAPES[name])
        with torch.device(device):
            model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    model.config.use_cache = False
    if recomputes:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.to(device).train()


def token_rows(name: str, text: bytes, length: int) -> Tensor:
    if name in SHAPES:
        tokens = list(text)
    else:
        tokenizer = AutoTokenizer.from_pretrained(name)
        tokens = tokenizer(text.decode(errors="ignore"), verbose=False)["input_ids"]
        length = min(
            length, getattr(AutoConfig.from_pretrained(name), "max_position_embeddings", length)
        )
    if len(tokens) < length:
        raise SystemExit(f"the text must have at least {length} tokens")
    return torch.tensor(tokens[: len(tokens) // length * length]).view(-1, 1, length)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help=f"a Hub name, a folder, or one of {[*SHAPES]}",
    )
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--tokens", type=int, default=2048, help="in a batch")
    parser.add_argument("--accumulate", type=int, default=4, help="batches in a step")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--cap-gib", type=float, help="use no more of the GPU than this")
    parser.add_argument("--output", type=Path, help="a folder for the model")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    on_gpu = args.device != "cpu"
    if on_gpu and args.cap_gib:
        total = torch.cuda.get_device_properties(args.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, args.cap_gib * 2**30 / total))

    torch.manual_seed(0)
    text = args.text.read_bytes() if args.text else language_reference()
    model, rows = load_model(args.model, args.device), token_rows(args.model, text, args.tokens)
    optimizer = optim.AdamW(
        model.named_parameters(),
        args.lr,
        max_grad_norm=1.0,
        master_weights=True,
        state_dtype="int8",
        offload=True,
        offload_gradients=True,
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: warmup_and_cosine(step, args.steps)
    )

    batches = cycle(rows.to(args.device))
    for step in range(args.steps):
        start, mean = time.perf_counter(), torch.zeros((), device=args.device)
        for row in islice(batches, args.accumulate):
            loss = model(input_ids=row, labels=row).loss / args.accumulate
            loss.backward()
            mean += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        print(f"step {step + 1}: loss {mean.item():.4f}, {time.perf_counter() - start:.2f} s")
    if on_gpu:
        print(f"at most {torch.cuda.max_memory_allocated(args.device) / 2**30:.1f} GiB on the GPU")
    if args.output:
        model.save_pretrained(args.output)


if __name__ == "__main__":
    main()
