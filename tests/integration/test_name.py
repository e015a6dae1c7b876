"""However it was loaded, the package is `fused_optim`, and opens what another build saved."""

import importlib
import inspect
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import optim, run_python

VARIANT = Path(optim.__file__).parent


def test_public_classes_and_functions_belong_to_fused_optim():
    for path, module in (("fused_optim", optim), ("fused_optim.compat", optim.compat)):
        assert importlib.import_module(path) is module
        for name in set(module.__all__) - {"compat"}:
            value = getattr(module, name)
            assert (value.__module__, value.__qualname__) == (path, name)
            assert pickle.loads(pickle.dumps(value)) is value
    assert optim.Muon.groups.__module__ == "fused_optim"
    assert pickle.loads(pickle.dumps(optim.Muon.groups)) is optim.Muon.groups


def test_no_file_runs_again_under_the_name():
    for path in VARIANT.rglob("*.py"):
        parts = path.relative_to(VARIANT).with_suffix("").parts
        name = "".join(f".{part}" for part in parts if part != "__init__")
        if not name.startswith(".fused_optim"):  # the builder's shim for old loaders
            assert sys.modules[f"fused_optim{name}"] is sys.modules[optim.__name__ + name]


def test_the_source_of_functions_and_methods_is_found():
    assert "def grad_norm(" in inspect.getsource(optim.grad_norm)
    assert "def groups(" in inspect.getsource(optim.Muon.groups)
    assert "adamw_betas" in inspect.getsource(optim.Muon.__init__)


def test_a_compiled_caller_may_import_the_name():
    import fused_optim

    weight = torch.ones(3)
    weight.grad = torch.ones(3)
    optimizer = fused_optim.Adam([weight], lr=0.25)

    @torch.compile(backend="eager", fullgraph=True)
    def norm():
        return fused_optim.grad_norm([weight.grad])

    assert norm().item() == pytest.approx(3**0.5)
    torch.compile(lambda: optimizer.step(), backend="eager")()
    torch.testing.assert_close(weight, torch.full((3,), 0.75))


@pytest.fixture
def wheel(tmp_path):
    """The folder that an installed wheel is in. A wheel has the variant's Python."""
    shutil.copytree(VARIANT, tmp_path / "site/fused_optim")
    return tmp_path / "site"


@pytest.mark.slow
@pytest.mark.callers
def test_what_one_build_saves_opens_with_another(wheel, tmp_path):
    script = Path(__file__).with_name("name_scenarios.py")
    for scenario in ("hub_before_the_wheel", "wheel_before_the_hub", "wheel_alone"):
        run_python(script, scenario, wheel, cwd=tmp_path)
