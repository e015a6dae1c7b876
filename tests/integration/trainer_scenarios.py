"""Trainers that train and save in some processes, and are reopened in others."""

import os
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from integration import embeddings
from integration.ranks import from_all_ranks, whole
from integration.trainers import (
    HALFWAY,
    SAVING,
    SMALL_STATES,
    STEPS,
    arguments,
    from_the_page,
    tiny_model,
    trained,
    trained_past_its_best,
    trainer_for,
    weights_of,
)
from integration.zero_scenario import zero
from support import BF16, assert_close, assert_same_bits, optim, params_of
from torch.distributed.tensor import DTensor


@contextmanager
def spread_by(way):
    """Gives the arguments for it. accelerate turns FSDP on only for accelerators, so this does."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, PartialState

    def init(self, *args, real=AcceleratorState.__init__, fsdp_plugin=None, **options):
        real(self, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    with mock.patch.object(AcceleratorState, "__init__", init):
        yield {} if way == "DDP" else {"fsdp": True, "fsdp_config": {"state_dict_type": way}}


FULL, SHARDED = "FULL_STATE_DICT", "SHARDED_STATE_DICT"


def whole_weights(trainer, way):
    wrapped, weights = trainer.model_wrapped, weights_of(trainer)
    assert isinstance(wrapped, torch.nn.parallel.DistributedDataParallel) == (way == "DDP")
    assert all(isinstance(param, DTensor) != (way == "DDP") for param in weights)
    assert set(params_of(trainer.optimizer)) == set(weights)
    return [whole(param.detach()) for param in weights]


def language_trainer(model, settings, ours):
    args = arguments(**settings)
    pair = optim.for_trainer(args, **ours) if ours is not None else None
    kind = from_the_page("HostTrainer") if ours and ours.get("offload") else None
    return trainer_for(model(), args, kind, optimizer_cls_and_kwargs=pair)


def preference_trainer(model, settings, ours):
    from datasets import Dataset
    from transformers import ByT5Tokenizer
    from trl import DPOConfig, DPOTrainer

    rows = [{"prompt": f"{n} is", "chosen": f" {n % 2}", "rejected": " no"} for n in range(24)]
    args, data = arguments(DPOConfig, **settings), Dataset.from_list(rows)
    trainer = DPOTrainer(
        model(), model(), args, train_dataset=data, processing_class=ByT5Tokenizer()
    )
    if ours is not None:
        trainer.optimizer_cls_and_kwargs = optim.for_trainer(trainer.args, **ours)
    return trainer


def resumes(make, way, options, is_reopened, dtype=BF16, **changes):
    """In float32 it also follows torch's AdamW."""

    def run(options, resume=None, **saving):
        trainer = make(model, {**settings, **changes, **saving}, options)
        trainer.train(resume)
        assert isinstance(trainer.optimizer.optimizer, torch.optim.AdamW) == (options is None)
        return whole_weights(trainer, way)

    # Without decay, only a gradient moves a weight.
    changes["weight_decay"] = 0.0
    model = partial(tiny_model, dtype, tie_word_embeddings=dtype == BF16)
    with spread_by(way) as settings:
        if is_reopened:
            return assert_same_bits(run(options, HALFWAY), torch.load("weights.pt"))
        weights = run(options, **SAVING)
        assert not any(map(torch.equal, weights, model().parameters()))
        for weight in weights:
            assert_same_bits(*from_all_ranks(weight))
        if dtype == torch.float32:
            assert_close(weights, run(None), 1e-4)
        if options.get("step_in_backward"):
            assert_same_bits(weights, run({**options, "step_in_backward": False}))
        if dist.get_rank() == 0:
            torch.save(weights, "weights.pt")


def sentence_transformers(is_reopened):
    from transformers import TrainerCallback

    class SaveTheHead(TrainerCallback):
        def on_save(self, args, state, control, **_):
            torch.save(loss.classifier.state_dict(), f"head-{state.global_step}.pt")

    model, args, data, loss = embeddings.parts(learning_rate_mapping={"linear": 0.002}, **SAVING)
    trainer = from_the_page("embedding_trainer")(model, args, data, loss, state_dtype="int8")
    if is_reopened:
        loss.classifier.load_state_dict(torch.load(f"head-{STEPS // 2}.pt"))
        trainer.train(HALFWAY)
        assert_same_bits(loss.state_dict(), torch.load("weights.pt"))
    else:
        trainer.add_callback(SaveTheHead)
        trainer.train()
        torch.save(loss.state_dict(), "weights.pt")


def best_step_under_fsdp2():
    with spread_by(FULL) as settings:
        trainer, best = trained_past_its_best(**settings)
        model, optimizer = trainer.model, from_the_page("best_optimizer")(trainer)
        exported = [optimizer.master_state_dict(model), optimizer.ema_state_dict(model)]
        assert_same_bits(whole(exported), best)


def backward_under_ddp_is_refused():
    from transformers import TrainingArguments
    from transformers.training_args import ParallelMode

    model = tiny_model()
    # Only on a GPU does the Trainer wrap a single rank.
    with mock.patch.object(TrainingArguments, "parallel_mode", ParallelMode.DISTRIBUTED):  # noqa: SIM117
        with pytest.raises(RuntimeError, match="not built for DDP"):
            trained(arguments(max_grad_norm=0), model=model, step_in_backward=True)
    assert_same_bits(list(model.parameters()), list(tiny_model().parameters()))


def backward_under_fsdp1_is_refused():
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # FSDP1 takes "cpu:0" for another device
    with spread_by(FULL) as settings, pytest.raises(RuntimeError, match="not built for FSDP1"):
        settings["fsdp_config"].update(version=1, sync_module_states=False)
        trained(arguments(max_grad_norm=0, **settings), step_in_backward=True)


def twice(scenario, *given, **options):
    return [partial(scenario, *given, is_reopened, **options) for is_reopened in (False, True)]


MUON = {"cls": optim.Muon, "adjust_lr_fn": "match_rms_adamw", "offload": True}
IN_BACKWARD = {"max_grad_norm": 0, "gradient_accumulation_steps": 2}
# The number of ranks, and what they run. Each function gets new processes, in the same folder.
SCENARIOS = {
    "ddp": (2, twice(resumes, language_trainer, "DDP", {}, dtype=torch.float32)),
    "ddp_muon": (2, twice(resumes, language_trainer, "DDP", MUON)),
    "fsdp2": (2, twice(resumes, language_trainer, FULL, {}, dtype=torch.float32)),
    "fsdp2_muon": (2, twice(resumes, language_trainer, FULL, {**MUON, **SMALL_STATES})),
    "fsdp2_in_backward": (
        2,
        twice(
            resumes,
            language_trainer,
            SHARDED,
            {"step_in_backward": True, "ema_decay": 0.9},
            **IN_BACKWARD,
        ),
    ),
    "dpo_ddp": (2, twice(resumes, preference_trainer, "DDP", {})),
    "dpo_fsdp2": (2, twice(resumes, preference_trainer, SHARDED, {}, dtype=torch.float32)),
    "sentence_transformers": (1, twice(sentence_transformers)),
    "best_step_under_fsdp2": (2, [best_step_under_fsdp2]),
    "backward_under_ddp": (2, [backward_under_ddp_is_refused]),
    "backward_under_ddp_of_one_rank": (1, [backward_under_ddp_is_refused]),
    "backward_under_fsdp1": (2, [backward_under_fsdp1_is_refused]),
    "zero": (2, [zero]),
}
