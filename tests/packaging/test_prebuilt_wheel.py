"""The wheel of `make dist` installs and trains with nothing but torch.

FUSED_OPTIM_WHEEL names one to test. Without it, the variant under test is packed.
"""

import importlib.metadata
import os
import platform
import zipfile
from pathlib import Path

import pytest
from installed import assert_it_trains, new_environment
from packaging.requirements import Requirement
from projects import VARIANT
from support import run_python

from tools.config import Config

pytestmark = [pytest.mark.packaging, pytest.mark.xdist_group("prebuilt")]

BESIDE_THE_HUBS = """
import sys, kernels, pathlib, torch
sys.path.insert(0, sys.argv[1])
import fused_optim

for module in (fused_optim, kernels.get_local_kernel(pathlib.Path(sys.argv[2]))):
    weight = torch.ones(3)
    weight.grad = torch.ones(3)
    module.Adam([weight], lr=0.25).step()
    torch.testing.assert_close(weight, torch.full((3,), 0.75))
    print(module.__file__)
"""


def pack(folder):
    from tools.prebuilt_wheel import write_wheel  # the version matrix lacks what this imports

    return write_wheel(Config(), [VARIANT], folder)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return pack(tmp_path_factory.mktemp("dist"))


@pytest.fixture
def wheel(request):
    given = os.environ.get("FUSED_OPTIM_WHEEL")
    return Path(given).resolve() if given else request.getfixturevalue("packed")


def link_with_dependencies(requirement, packages):
    """Links save downloading them."""
    distribution = importlib.metadata.distribution(requirement.name)
    for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (packages / name).exists():
            (packages / name).symlink_to(distribution.locate_file(name))
    extras = [{"extra": extra} for extra in ["", *requirement.extras]]
    for needed in map(Requirement, distribution.requires or []):
        if not needed.marker or any(map(needed.marker.evaluate, extras)):
            link_with_dependencies(needed, packages)


def test_it_installs_and_trains_with_no_compiler_and_no_other_package(wheel, tmp_path):
    python, packages = new_environment(tmp_path / "venv")
    link_with_dependencies(Requirement("torch"), packages)
    bare = {"PATH": str(python.parent), "CXX": None, "CUDA_HOME": None, "LOCAL_KERNELS": None}
    install = ["install", "--no-index", "--no-compile", wheel]
    run_python("-m", "pip", "--python", python, *install, PYTHONPATH=None, **bare)
    assert not {"kernels", "huggingface_hub", "numpy"} & {path.name for path in packages.iterdir()}
    assert_it_trains(python, **bare)


def test_its_python_is_a_variants_but_for_ops(wheel):
    assert wheel.name.endswith(f"-cp310-abi3-manylinux_2_28_{platform.machine()}.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {n: archive.read(n) for n in archive.namelist() if n.endswith((".py", ".typed"))}
    del held["fused_optim/_ops.py"]
    paths = [*VARIANT.rglob("*.py"), VARIANT / "py.typed"]
    assert held == {
        f"fused_optim/{path.relative_to(VARIANT)}": path.read_bytes()
        for path in paths
        if path.name != "_ops.py"
    }


def test_it_works_beside_the_variant_that_it_was_made_from(packed, tmp_path):
    """Both have one op namespace, and torch aborts if that is registered twice."""
    with zipfile.ZipFile(packed) as archive:
        archive.extractall(tmp_path)
    loaded = run_python("-c", BESIDE_THE_HUBS, tmp_path, VARIANT).stdout.split()
    assert [Path(file).parent for file in loaded] == [tmp_path / "fused_optim", VARIANT]


def test_packing_again_gives_the_same_bytes_and_leaves_no_older_version(packed, tmp_path):
    name, _, tag = packed.name.split("-", 2)
    (tmp_path / f"{name}-0.1-{tag}").touch()
    again = pack(tmp_path)
    assert list(tmp_path.iterdir()) == [again]
    assert again.read_bytes() == packed.read_bytes()
