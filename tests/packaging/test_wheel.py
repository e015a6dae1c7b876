"""Each way of installing gives `import fused_optim`, and it trains away from the checkout."""

import site

import interface
import pytest
from projects import ARCHS, build, commit_all, copy_project, copy_with_objects
from support import ROOT, optim, run_python

pytestmark = [pytest.mark.packaging, pytest.mark.xdist_group("wheel")]

TRAIN = """
import pathlib, sys, torch, fused_optim, interface

package = pathlib.Path(fused_optim.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()
print(interface.describe(fused_optim), end="")

torch.manual_seed(0)
model, inputs = torch.nn.Linear(4, 1), torch.randn(64, 4)
optimizer = fused_optim.AdamW(model.parameters(), lr=0.05, weight_decay=0)
for _ in range(300):
    optimizer.zero_grad()
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    loss.backward()
    optimizer.step()
assert loss < 1e-4, loss
"""


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    """A build directory in which the kernels are compiled already."""
    stage = tmp_path_factory.mktemp("stage")
    build(copy_with_objects(stage / "source"))
    return stage


def directory(project, _):
    return project


def wheel_from_sdist(project, pip):
    run_python("-m", "build", "--sdist", project, PYTHONPATH=None)
    pip("wheel", "--no-deps", "--wheel-dir", project, *project.glob("dist/*.tar.gz"))
    return next(project.glob("*.whl"))


def git_url(project, _):
    commit_all(project)
    return f"git+file://{project}"


@pytest.mark.parametrize("source", [directory, wheel_from_sdist, git_url])
def test_install_and_train(tmp_path, stage, source):
    run_python("-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    # It sees this Python's torch and pip, which saves downloading them.
    (packages,) = tmp_path.glob("venv/lib/python*/site-packages")
    (packages / "parent.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    )

    def pip(*arguments):
        options = {
            "FUSED_OPTIM_BUILD_DIR": str(stage),
            "FUSED_OPTIM_ARCH": " ".join(ARCHS) or "none",
        }
        run_python("-m", "pip", *arguments, cwd=tmp_path, python=python, PYTHONPATH=None, **options)

    def object_times():
        return {path: path.stat().st_mtime_ns for path in stage.rglob("*.o")}

    # A module of its own gives this build its own id, so it compiles the binding and links.
    project, before = copy_project(tmp_path / "project"), object_times()
    (project / "torch-ext/fused_optim/_origin.py").write_text(f"ORIGIN = {source.__name__!r}\n")
    pip("install", source(project, pip))
    compiled = [path.name for path, _ in object_times().items() - before.items()]
    assert compiled == ["torch_binding.cpp.o"]
    assert source.__name__ in (packages / "fused_optim/_origin.py").read_text()

    result = run_python("-c", TRAIN, cwd=tmp_path, python=python, PYTHONPATH=str(ROOT / "tests"))
    assert result.stdout == interface.describe(optim)
