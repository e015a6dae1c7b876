"""Tiny models and their Trainers, and the code of docs/trainers.md."""

import functools
import re

import pytest
import torch
from pages import blocks_of
from support import BF16, optim

# The imports take longer than the tests, so one worker runs them all.
IN_ONE_WORKER = [
    pytest.mark.callers,
    pytest.mark.slow,
    pytest.mark.xdist_group("trainers"),
    pytest.mark.usefixtures("alone_and_offline"),
]
PAGE = "docs/trainers.md"
LR, BETAS, EPS, DECAY, STEPS = 1e-2, (0.8, 0.95), 1e-4, 0.3, 8
SMALL_STATES = {"master_weights": True, "state_dtype": "int8"}
ADAM = {"betas": BETAS, "eps": EPS}
SAVING = {"save_strategy": "steps", "save_steps": STEPS // 2}
HALFWAY = f"run/checkpoint-{STEPS // 2}"


def forget_accelerates_state():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def run_block(block):
    """After the page's first block, each stands alone."""
    names = {}
    exec(blocks_of(PAGE)[0], names)
    exec(block, names)
    return names


@functools.cache
def from_the_page(name):
    (block,) = [own for own in blocks_of(PAGE) if re.search(rf"(?m)^(def|class) {name}\b", own)]
    return run_block(block)[name]


def arguments(kind=None, **changes):
    from transformers import TrainingArguments

    usual = {
        "output_dir": "run", "learning_rate": LR, "adam_beta1": BETAS[0], "adam_beta2": BETAS[1],
        "adam_epsilon": EPS, "weight_decay": DECAY, "max_steps": STEPS, "logging_steps": 1,
        "per_device_train_batch_size": 4, "save_strategy": "no", "bf16": False, "use_cpu": True,
        "report_to": "none", "disable_tqdm": True,
    }  # fmt: skip
    return (kind or TrainingArguments)(**{**usual, **changes})


def tiny_model(dtype=torch.float32, lora=False, **config):
    """In every dtype it starts from the same values."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=384, num_hidden_layers=1, initializer_range=0.1, **sizes, **config)
    )
    if lora:
        from peft import LoraConfig, get_peft_model

        adapters = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", lora_alpha=32)
        model = get_peft_model(model, adapters)
    for param in model.parameters():
        param.data = param.data.to(BF16).to(dtype)
    return model


def trainer_for(model, args, kind=None, **keywords):
    import transformers

    tokens = torch.randint(3, 12, (24, 16), generator=torch.Generator().manual_seed(0))
    if type(args) is transformers.TrainingArguments:
        rows = [{"input_ids": row, "labels": row} for row in tokens]
        return (kind or transformers.Trainer)(model, args, train_dataset=rows, **keywords)
    import datasets
    import trl

    rows = datasets.Dataset.from_dict({"input_ids": tokens.tolist()})
    tokenizer = transformers.ByT5Tokenizer()
    return trl.SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer, **keywords)


def trained(args, cls=optim.AdamW, model=None, resume=None, **options):
    pair = optim.for_trainer(args, cls, **options)
    trainer = trainer_for(model or tiny_model(), args, optimizer_cls_and_kwargs=pair)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def weights_of(trainer):
    return list(trainer.model.parameters())


def trained_past_its_best(**changes):
    """The Trainer, and the master weights and the averages of its best step."""
    from integration.ranks import whole
    from transformers import TrainerCallback

    class Export(TrainerCallback):
        def on_save(self, args, state, control, model, optimizer, **_):
            own = optimizer.optimizer
            exported = [own.master_state_dict(model), own.ema_state_dict(model)]
            at_step[state.global_step] = whole(exported)

    at_step, scores = {}, iter([1, 3, 2])
    args = arguments(
        max_steps=3, eval_strategy="steps", eval_steps=1, save_strategy="steps", save_steps=1,
        load_best_model_at_end=True, metric_for_best_model="score", **changes,
    )  # fmt: skip
    row = torch.arange(3, 12)
    trainer = trainer_for(
        tiny_model(BF16), args, callbacks=[Export],
        eval_dataset=[{"input_ids": row, "labels": row}] * 8,
        compute_metrics=lambda _: {"score": next(scores)},
        preprocess_logits_for_metrics=lambda logits, labels: labels,
        optimizer_cls_and_kwargs=optim.for_trainer(args, master_weights=True, ema_decay=0.9),
    )  # fmt: skip
    trainer.train()
    return trainer, at_step[2]
