"""The recipes of docs/config-files.md."""

import shutil
import sys
import types
from pathlib import Path

import pytest
import torch
from pages import blocks_of
from support import assert_same_bits, optim, run_python, set_grads

pytestmark = [pytest.mark.callers, pytest.mark.slow, pytest.mark.xdist_group("trainers")]

# config_scenarios.py runs the first, and the tests below the others.
_, AXOLOTL, NERFSTUDIO = blocks_of("docs/config-files.md")


def test_a_run_saved_with_the_hubs_build_goes_on_with_the_wheel(tmp_path):
    script = Path(__file__).with_name("config_scenarios.py")
    run_python(script, "save", cwd=tmp_path)
    shutil.copytree(Path(optim.__file__).parent, tmp_path / "site/fused_optim")
    output = run_python(script, "reopen", cwd=tmp_path, PYTHONPATH=str(tmp_path / "site")).stdout
    assert output.count("passed") == 3


def run_with(monkeypatch, code, modules):
    """These stacks need a GPU or another Python, so what the recipe imports is stood in for."""
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**members))
    names = {}
    exec(code, names)
    return names


def test_axolotls_plugin_chooses_the_trainers_optimizer(monkeypatch, tmp_path):
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    names = run_with(monkeypatch, AXOLOTL, {"axolotl.integrations.base": {"BasePlugin": object}})
    model = torch.nn.Linear(3, 3)
    try:
        trainer = Trainer(model, TrainingArguments(tmp_path, learning_rate=0.5, use_cpu=True))
        names["FusedOptim"]().post_trainer_create({}, trainer)
        optimizer = trainer.create_optimizer()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert type(optimizer) is optim.AdamW
    assert [(len(own["params"]), own["lr"]) for own in optimizer.param_groups] == [(1, 0.5)] * 2


class Splatfacto(torch.nn.Module):
    """Like nerfstudio's, it loads into new parameters of the checkpoint's size."""

    def __init__(self, points):
        super().__init__()
        self.gauss_params = torch.nn.ParameterDict({"means": torch.randn(points, 3)})

    def load_state_dict(self, state, **options):
        self.gauss_params["means"] = torch.zeros_like(state["gauss_params.means"])
        super().load_state_dict(state, **options)


@pytest.mark.parametrize("points", [5, 9])
def test_splatfacto_trains_on_after_a_resume(monkeypatch, points):
    space = types.SimpleNamespace
    given = space(pipeline=space(model=space()), optimizers={"means": {"optimizer": space()}})
    modules = {
        "nerfstudio.configs.method_configs": {"method_configs": {"splatfacto": given}},
        "nerfstudio.models.splatfacto": {"SplatfactoModel": Splatfacto},
        "nerfstudio.plugins.types": {"MethodSpecification": lambda config, _: config},
    }
    config = run_with(monkeypatch, NERFSTUDIO, modules)["method"]
    saved, resumed = (config.pipeline.model._target(own) for own in (points, 5))
    cls = config.optimizers["means"]["optimizer"]._target
    first, second = (cls(model.parameters()) for model in (saved, resumed))
    set_grads(saved.parameters())
    first.step()

    with pytest.raises(RuntimeError):  # its pipeline then tries again, less strictly
        resumed.load_state_dict({**saved.state_dict(), "unknown": torch.ones(1)}, strict=True)
    resumed.load_state_dict(saved.state_dict(), strict=False)
    second.load_state_dict(first.state_dict())
    set_grads(saved.parameters(), resumed.parameters())
    first.step()
    second.step()
    assert cls is optim.Adam
    assert_same_bits(resumed.state_dict(), saved.state_dict())
