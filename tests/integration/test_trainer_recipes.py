"""The recipes of docs/trainers.md."""

import copy
import importlib.util
import re
import sys
import types
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
from integration.trainers import (
    ADAM,
    BETAS,
    DECAY,
    EPS,
    IN_ONE_WORKER,
    LR,
    PAGE,
    from_the_page,
    run_block,
    trained_past_its_best,
)
from pages import blocks_of
from support import assert_same_bits, optim, params_of, relative_error

pytestmark = IN_ONE_WORKER


@contextmanager
def timms_factory():
    """The factory and the groups are timm's own. Only its models, which need torchvision, are left
    out, because PyPI's torchvision does not load beside every build of torch."""
    if importlib.util.find_spec("torchvision"):
        yield
        return
    (folder,) = importlib.util.find_spec("timm").submodule_search_locations
    bare = {}
    for name, path in {"timm": "", "timm.models": "models", "timm.layers": "layers"}.items():
        bare[name] = types.ModuleType(name)
        bare[name].__path__ = [f"{folder}/{path}"]
    sys.modules.update(bare)
    try:
        from timm.layers.config import use_reentrant_ckpt

        bare["timm.layers"].use_reentrant_ckpt = use_reentrant_ckpt
        from timm.models._manipulate import group_parameters

        bare["timm.models"].group_parameters = group_parameters
        yield
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "timm"]:
            del sys.modules[name]


# The other blocks only define functions and classes, which have tests of their own.
RECIPES = [block for block in blocks_of(PAGE) if re.search(r"(?m)^\(?optimizer\b", block)]


def name_of(block):
    """The last thing that it imports, or else its place."""
    return (re.findall(r"import (?:\w+, )*(\w+)", block) or [str(RECIPES.index(block))])[-1]


@pytest.mark.parametrize("block", RECIPES, ids=name_of)
def test_a_recipe_of_the_page_steps_every_parameter(block):
    with timms_factory() if "timm" in block else nullcontext():
        optimizer = run_block(block)["optimizer"]
    assert isinstance(optimizer, (optim.AdamW, optim.Muon, optim.SelectiveAdam))
    assert all(optimizer.state[param]["step"] > 0 for param in params_of(optimizer))


def test_only_the_new_tokens_are_trained():
    (block,) = [own for own in RECIPES if "is_new" in own]
    keeping = block.replace(
        "Trainer(model", "before = [t.detach().clone() for t in tables]\nTrainer(model"
    )
    names = run_block(keeping)
    for table, before in zip(names["tables"], names["before"], strict=True):
        assert_same_bits(table[:384], before[:384])
        assert (table[384:] != before[384:]).all()


def test_the_page_has_no_block_that_is_not_run():
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("*.py"))
    for block in blocks_of(PAGE)[1:]:
        if block not in RECIPES:
            (name,) = re.findall(r"(?m)^(?:def|class) (\w+)", block)
            assert f'from_the_page("{name}")' in tests


@pytest.mark.parametrize(
    ("name", "info", "options"),
    [
        ("AdamW", {"has_betas": True}, {"betas": BETAS, "eps": EPS}),
        ("Adan", {"has_betas": True, "num_betas": 3}, {"betas": (0.9, 0.8, 0.7), "eps": EPS}),
        ("Lion", {"has_betas": True, "has_eps": False}, {"betas": BETAS}),
        ("SGD", {"has_momentum": True, "has_eps": False}, {"momentum": 0.5}),
    ],
)
def test_timms_factory_passes_on_what_each_class_has(name, info, options):
    model, given = torch.nn.Linear(4, 4), {**ADAM, **options}
    with timms_factory():
        from timm.optim import OptimInfo, OptimizerRegistry

        registry = OptimizerRegistry()
        registry.register(OptimInfo("ours", getattr(optim, name), **info))
        optimizer = registry.create_optimizer(model, "ours", LR, DECAY, **given)
    for group in optimizer.param_groups:
        assert group.items() >= {"lr": LR, **options}.items()
        assert [group["weight_decay"]] == [DECAY * (p.dim() > 1) for p in group["params"]]


@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_best_steps_residuals_and_averages_come_back(device, save_only_model):
    trainer, best = trained_past_its_best(save_only_model=save_only_model, use_cpu=device == "cpu")
    model, optimizer = trainer.model, trainer.optimizer.optimizer
    if save_only_model:
        best = [{key: value.float() for key, value in model.state_dict().items()}] * 2
    for export, expected in zip((optimizer.master_state_dict, optimizer.ema_state_dict), best):
        assert relative_error(export(model).values(), expected.values()) > 0
    assert from_the_page("best_optimizer")(trainer) is optimizer
    assert_same_bits([optimizer.master_state_dict(model), optimizer.ema_state_dict(model)], best)


class Regression:
    """Under Lightning. It notes the weights of each validation."""

    def __init__(self, device, callbacks, fails=False):
        import lightning

        seen = self.validated = []

        class Module(lightning.LightningModule):
            def training_step(self, batch):
                return (self.layer(batch) - 1).square().mean()

            def validation_step(self, batch):
                seen.append(copy.deepcopy(self.state_dict()))
                if fails and self.global_step:
                    raise ZeroDivisionError
                self.log("score", [9.0, 3.0, 1.0, 2.0][self.global_step // 4])

            def configure_optimizers(self):
                return optim.AdamW(self.parameters(), lr=0.1, ema_decay=0.9)

        torch.manual_seed(0)
        self.module, self.rows = Module(), torch.randn(16, 8)
        self.module.layer = torch.nn.Linear(8, 8)
        self.trainer = lightning.Trainer(
            accelerator=device, devices=1, max_epochs=3, logger=False, callbacks=callbacks,
            enable_progress_bar=False, enable_model_summary=False,
        )  # fmt: skip

    def fit(self, checkpoint=None):
        loaders = (torch.utils.data.DataLoader(self.rows, size) for size in (4, 16))
        self.trainer.fit(self.module, *loaders, ckpt_path=checkpoint)
        return self


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning_validates_on_the_averages_and_saves_the_trained_weights(device):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def fit(folder, averages, resume=None):
        saver = ModelCheckpoint(folder, monitor="score", save_on_train_epoch_end=False)
        callbacks = [saver, from_the_page("ValidateOnAverages")()] if averages else [saver]
        run = Regression(device, callbacks).fit(resume)
        return run, saver.best_model_path

    (plain, plain_path), (ours, path) = fit("plain", False), fit("ours", True)
    best, plain_best = (torch.load(own, map_location="cpu") for own in (path, plain_path))
    assert best["global_step"] == 8
    assert_same_bits(best["state_dict"], plain_best["state_dict"])
    averages = [entry["ema"] for entry in plain_best["optimizer_states"][0]["state"].values()]
    assert relative_error(averages, best["state_dict"].values()) > 0.01
    assert_same_bits(
        [[*own.values()] for own in (ours.validated[2], best["averages"])], [averages] * 2
    )

    resumed, _ = fit("ours", True, path)
    for run in (ours, resumed):
        assert_same_bits(run.module.state_dict(), plain.module.state_dict())
    assert_same_bits(resumed.validated[-1], ours.validated[-1])

    loader = torch.utils.data.DataLoader(ours.rows, 16)
    ours.trainer.validate(ours.module, loader, ckpt_path=path, verbose=False)
    assert_same_bits(ours.validated[-1], best["state_dict"])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning_saves_the_trained_weights_when_a_validation_fails():
    from lightning.pytorch.callbacks import OnExceptionCheckpoint

    plain = Regression("cpu", []).fit()
    callbacks = [OnExceptionCheckpoint("failed", "last"), from_the_page("ValidateOnAverages")()]
    with pytest.raises(ZeroDivisionError):
        Regression("cpu", callbacks, fails=True).fit()
    assert_same_bits(torch.load("failed/last.ckpt")["state_dict"], plain.validated[1])
