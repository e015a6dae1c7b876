"""New environments, and what a user of an installed `fused_optim` does in one."""

import interface
from support import ROOT, optim, run_python

TRAIN = """
import importlib.metadata, pathlib, sys, torch, fused_optim, interface

package = pathlib.Path(fused_optim.__file__).parent
assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()
installed = {file.parts[0] for file in importlib.metadata.files("fused-optim")}
assert {name for name in installed if not name.endswith(".dist-info")} == {"fused_optim"}, installed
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


def new_environment(folder):
    """Returns its Python and its site-packages."""
    run_python("-m", "venv", "--without-pip", folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    return folder / "bin/python", packages


def assert_it_trains(python, **env):
    options = {"cwd": python.parent, "PYTHONPATH": str(ROOT / "tests"), **env}
    assert run_python("-c", TRAIN, python=python, **options).stdout == interface.describe(optim)
