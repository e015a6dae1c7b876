"""Each way of installing gives `import fused_optim`, and it trains away from the checkout."""

import site
import subprocess
from pathlib import Path

import pytest
from support import ROOT, copy_project, run_python

pytestmark = pytest.mark.packaging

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


def directory(project, _):
    return project


def wheel_from_sdist(project, python):
    run_python("-m", "build", "--sdist", project, PYTHONPATH=None)
    (sdist,) = project.glob("dist/*.tar.gz")
    run_python(
        "-m", "pip", "wheel", "--no-deps", sdist, cwd=project, python=python, PYTHONPATH=None
    )
    return next(project.glob("*.whl"))


def git_url(project, _):
    git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        subprocess.run([*git, *command], check=True)
    return f"git+file://{project}"


@pytest.mark.parametrize("source", [directory, wheel_from_sdist, git_url])
def test_install_and_train(tmp_path, source):
    run_python("-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    # It sees this Python's torch and pip, which saves downloading them.
    (packages,) = tmp_path.glob("venv/lib/python*/site-packages")
    (packages / "parent.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    )

    requirement = source(copy_project(tmp_path / "project"), python)
    run_python("-m", "pip", "install", requirement, cwd=tmp_path, python=python, PYTHONPATH=None)
    tests = Path(__file__).parent
    result = run_python("-c", TRAIN, cwd=tmp_path, python=python, PYTHONPATH=str(tests))
    assert result.stdout == (ROOT / "tests/data/interface.txt").read_text()
