"""The flake, as far as it can be tested without the builder and nixpkgs."""

import ast
import json
import shutil
import subprocess
import sys

import pytest
from projects import VARIANT
from support import ROOT, run_python

pytestmark = pytest.mark.packaging

# It takes a subset of the real builder's arguments and has its systems, but builds nothing.
STAND_IN_BUILDER = """{
  outputs = _: {
    lib.genKernelFlakeOutputs = { path, self, pythonCheckInputs }:
      let seen = {
        inherit ((builtins.fromTOML (builtins.readFile (path + "/build.toml"))).general) name;
        testPackages = pythonCheckInputs { hypothesis = "hypothesis"; };
      };
      in { packages = { aarch64-darwin = seen; aarch64-linux = seen; x86_64-linux = seen; }; };
  };
}"""


@pytest.fixture
def nix(tmp_path):
    """Runs nix offline, with a store of its own, in a copy of the flake."""
    if not shutil.which("nix"):
        pytest.skip("no nix")
    (tmp_path / "flake").mkdir()
    for name in ("flake.nix", "flake.lock", "build.toml"):
        shutil.copy(ROOT / name, tmp_path / "flake")
    options = ["--offline", "--store", tmp_path / "store"]
    options += ["--extra-experimental-features", "nix-command flakes"]
    return lambda *arguments: json.loads(
        subprocess.check_output(["nix", *options, *arguments, "--json"], cwd=tmp_path / "flake")
    )


@pytest.fixture
def packages(nix, tmp_path):
    (tmp_path / "builder").mkdir()
    (tmp_path / "builder/flake.nix").write_text(STAND_IN_BUILDER)
    override = ["--override-input", "kernel-builder", f"path:{tmp_path / 'builder'}"]
    return nix("eval", ".#packages", *override)


def test_the_lock_is_complete(nix):
    nodes = nix("flake", "metadata", "--no-update-lock-file")["locks"]["nodes"]
    assert nodes.pop("root")["inputs"] == {"kernel-builder": "kernel-builder"}
    assert nodes["kernel-builder"]["locked"]["repo"] == "kernels"
    assert all({"rev", "narHash"} <= set(node["locked"]) for node in nodes.values())


def test_the_flake_builds_this_tree_for_linux_alone(packages):
    names = {system: seen["name"] for system, seen in packages.items()}
    assert names == {"aarch64-linux": "fused-optim", "x86_64-linux": "fused-optim"}


def test_ci_test_has_every_package_that_it_imports(packages):
    imported = set()
    for name in ("conftest.py", "test_smoke.py"):
        for node in ast.walk(ast.parse((ROOT / "tests" / name).read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    available = {"kernels", "pytest", "torch", *packages["x86_64-linux"]["testPackages"]}
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names <= available


def test_ci_test_passes_on_what_the_builder_copies(tmp_path):
    """That is the Python files under tests/. The variables and options are the builder's too."""
    for path in ROOT.glob("tests/**/*.py"):
        copy = tmp_path / path.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    result = run_python(
        *("-m", "pytest", tmp_path / "tests", "-m", "kernels_ci", "-p", "no:cacheprovider"),
        *("-p", "no:xdist", "--strict-markers"),
        cwd=tmp_path,
        PYTHONPATH=str(VARIANT),
        LOCAL_KERNELS=f"org/fused-optim={VARIANT.parent}",
    )
    assert " passed" in result.stdout
