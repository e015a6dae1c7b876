"""The recipes that resume an offloaded run within the GPU memory that it trained in.

A GPU's memory is measured. On every device, so is the state that each framework sends there.
"""

import gc
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from integration.trainers import IN_ONE_WORKER, arguments, forget_accelerates_state, from_the_page
from support import assert_same_bits, optim
from torch import nn
from torch.utils._pytree import tree_leaves

pytestmark = [*IN_ONE_WORKER, pytest.mark.filterwarnings("ignore::UserWarning")]

# The state is three times the weights, which on a GPU are twice what a step stages.
OPTIONS, LAYERS, WIDTHS = {"offload": True, "ema_decay": 0.9}, 8, {"cpu": 16, "cuda": 2048}


class Network(nn.Sequential):
    def __init__(self, device):
        torch.manual_seed(0)
        super().__init__(*(nn.Linear(WIDTHS[device], WIDTHS[device]) for _ in range(LAYERS)))

    def forward(self, x):
        return {"loss": (super().forward(x) - 1).square().mean()}


def rows_for(device):
    return torch.randn(4, WIDTHS[device], generator=torch.Generator().manual_seed(0))


def bytes_in(values):
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))


@contextmanager
def noting_loads(device, sent):
    """The frameworks name the host by a string, and their own device by a `torch.device`."""
    real = torch.load

    def load(file, map_location=None, **options):
        is_sent = isinstance(map_location, torch.device)
        loaded = real(file, map_location=device if is_sent else map_location, **options)
        sent.append(bytes_in(loaded) * is_sent)
        return loaded

    with mock.patch.object(torch, "load", load):
        yield


# Each takes four steps and saves after two, or resumes from there in the way that it is told.
def with_trainer(device, way, sent):
    from transformers import Trainer, TrainingArguments

    class AsOneOfSeveralGpus(from_the_page("HostTrainer") if way == "recipe" else Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            gpu = torch.device("cuda")
            with mock.patch.multiple(TrainingArguments, world_size=2, device=gpu):  # noqa: SIM117
                with noting_loads(device, sent):
                    super()._load_optimizer_and_scheduler(checkpoint)

    saving = {} if way else {"save_strategy": "steps", "save_steps": 2}
    args = arguments(use_cpu=device == "cpu", max_steps=4, learning_rate=1e-4, **saving)
    trainer = AsOneOfSeveralGpus(
        Network(device),
        args,
        train_dataset=[{"x": row} for row in rows_for(device)],
        optimizer_cls_and_kwargs=optim.for_trainer(args, **OPTIONS),
    )
    trainer.train("run/checkpoint-2" if way else None)
    return trainer.model, trainer.optimizer.optimizer


def with_accelerate(device, way, sent):
    import accelerate

    class AsOneOfSeveralGpus(accelerate.Accelerator):
        def load_state(self, *folder, **options):
            several = {"num_processes": 2, "multi_device": True}
            with mock.patch.multiple(accelerate.Accelerator, **several), noting_loads(device, sent):
                super().load_state(*folder, **options)

    def move(state, target, real=accelerate.optimizer.move_to_device):
        sent.append(state.nbytes if isinstance(state, torch.Tensor) else 0)
        return real(state, target)

    accelerator, model = AsOneOfSeveralGpus(cpu=device == "cpu"), Network(device).to(device)
    optimizer = optim.AdamW(model.parameters(), lr=1e-4, **OPTIONS)
    with mock.patch.object(accelerate.optimizer, "move_to_device", move):
        if way == "load first":
            model.load_state_dict(torch.load("run/pytorch_model.bin", map_location="cpu"))
            optimizer.load_state_dict(torch.load("run/optimizer.bin", map_location="cpu"))
        if way == "recipe":
            resume = from_the_page("prepare_and_resume")
            model, wrapped = resume(accelerator, "run", model, optimizer)
        else:
            model, wrapped = accelerator.prepare(model, optimizer)
    if way == "usual":
        accelerator.load_state("run")
    for step in range(2 if way else 0, 4):
        accelerator.backward(model(rows_for(device).to(device))["loss"])
        wrapped.step()
        wrapped.zero_grad()
        if step == 1:
            accelerator.save_state("run", safe_serialization=False)
    return model, optimizer


def with_lightning(device, way, sent):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.strategies import strategy

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.network(batch)["loss"]

        def configure_optimizers(self):
            optimizer = optim.AdamW(self.parameters(), lr=1e-4, **OPTIONS)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def move(optimizer, target, real=strategy._optimizer_to_device):
        sent.append(bytes_in(list(optimizer.state.values())))
        real(optimizer, target)

    module = Module()
    module.network = Network(device)
    callbacks = [] if way == "usual" else [from_the_page("ResumeOnHost")()]
    callbacks += [] if way else [ModelCheckpoint("run", "{step}", save_top_k=-1, every_n_epochs=2)]
    trainer = lightning.Trainer(
        accelerator=device, devices=1, max_epochs=4, logger=False, callbacks=callbacks,
        enable_checkpointing=not way, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    loader = torch.utils.data.DataLoader(rows_for(device), 4)
    with mock.patch.object(strategy, "_optimizer_to_device", move):
        trainer.fit(module, loader, ckpt_path=Path("run/step=2.ckpt") if way else None)
    return module, trainer.optimizers[0]


def measured(run, device, way):
    """The averages at the end, the bytes of state that were sent, and the GPU's peak."""
    forget_accelerates_state()
    gc.collect()
    sent, before, peak = [], 0, 0
    if device == "cuda":
        torch._C._cuda_clearCublasWorkspaces()  # as Lightning does, in mid-run
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    model, optimizer = run(device, way, sent)
    if device == "cuda":
        peak = torch.cuda.max_memory_allocated() - before
    return [value.cpu() for value in optimizer.ema_state_dict(model).values()], sum(sent), peak


@pytest.mark.parametrize(
    ("run", "other_ways"),
    [
        pytest.param(with_trainer, ["usual"], id="Trainer"),
        pytest.param(with_accelerate, ["usual", "load first"], id="accelerate"),
        pytest.param(with_lightning, ["usual"], id="Lightning"),
    ],
)
def test_a_recipe_keeps_the_state_on_the_host(device, run, other_ways):
    expected, _, trained_in = measured(run, device, None)
    weights = bytes_in(expected)
    averages, sent, peak = measured(run, device, "recipe")
    assert_same_bits(averages, expected)
    assert sent == 0 and peak <= trained_in + weights / LAYERS
    for way in other_ways:
        averages, sent, peak = measured(run, device, way)
        assert_same_bits(averages, expected)
        assert sent >= 3 * weights, "the framework no longer needs its recipe"
        assert device == "cpu" or peak > trained_in + weights / 2
