"""build.toml, the flake and the checks of release libraries."""

import json
import shutil
import subprocess

import pytest
from support import ROOT

pytestmark = pytest.mark.packaging
needs_nix = pytest.mark.skipif(not shutil.which("nix"), reason="no nix")

# It has the real builder's arguments, but builds nothing.
STAND_IN_BUILDER = """{
  outputs = _: {
    lib.genKernelFlakeOutputs = { path, self }:
      let general = (builtins.fromTOML (builtins.readFile (path + "/build.toml"))).general;
      in { lib = { inherit (general) name; card = builtins.pathExists (path + "/CARD.md"); }; };
  };
}"""


def test_upstream_parser_accepts_build_toml():
    from kernels._rust import Build

    assert sorted(map(str, Build.open(ROOT).general.backends)) == ["cpu", "cuda"]


def test_build_toml_lists_every_source():
    """Nix copies only what is listed, so a missing header would fail there alone."""
    from tools.config import Config

    cpu, cuda = ({source.path for source in Config().sources(name)} for name in ("cpu", "cuda"))
    present = {str(path.relative_to(ROOT)) for path in ROOT.glob("csrc/*/*")}
    assert cuda == present | {"torch-ext/torch_binding.cpp"}
    assert cpu == {path for path in cuda if not path.startswith("csrc/cuda/")}
    assert set(Config().sources("cpu")) <= set(Config().sources("cuda"))


@pytest.fixture
def nix(tmp_path):
    """Runs nix offline, with a store of its own, in a copy of the flake."""
    (tmp_path / "flake").mkdir()
    for name in ("flake.nix", "flake.lock", "build.toml", "CARD.md"):
        shutil.copy(ROOT / name, tmp_path / "flake")
    options = ["--offline", "--store", tmp_path / "store"]
    options += ["--extra-experimental-features", "nix-command flakes"]
    return lambda *arguments: subprocess.check_output(
        ["nix", *options, *arguments], cwd=tmp_path / "flake"
    )


@needs_nix
def test_the_lock_is_complete(nix):
    nodes = json.loads(nix("flake", "metadata", "--json", "--no-update-lock-file"))["locks"][
        "nodes"
    ]
    assert nodes.pop("root")["inputs"] == {"kernel-builder": "kernel-builder"}
    assert nodes["kernel-builder"]["locked"]["repo"] == "kernels"
    assert all({"rev", "narHash"} <= set(node["locked"]) for node in nodes.values())


@needs_nix
def test_the_flake_hands_this_tree_to_the_builder(nix, tmp_path):
    (tmp_path / "builder").mkdir()
    (tmp_path / "builder/flake.nix").write_text(STAND_IN_BUILDER)
    override = ["--override-input", "kernel-builder", f"path:{tmp_path / 'builder'}"]
    assert json.loads(nix("eval", "--json", ".#lib", *override)) == {
        "name": "fused-optim",
        "card": True,
    }


@pytest.mark.parametrize(
    ("code", "flags", "problem"),
    [
        ("", [], None),
        ("", ["-s"], "is stripped"),
        ("", ["-Wl,-rpath,/opt"], "has an RPATH"),
        ("char filler[16000000] = {1};", [], "more than 15000000"),
        ('extern "C" void PyFrame_New(); void call() { PyFrame_New(); }', [], "breaks abi3"),
        ('extern "C" int gettid(); int call() { return gettid(); }', [], "breaks manylinux_2_28"),
    ],
)
def test_release_checks_find_each_problem(tmp_path, code, flags, problem):
    from tools.checks import problems_of

    library = tmp_path / "library.so"
    compiler = ["c++", "-shared", "-fPIC", *flags, "-x", "c++", "-", "-o", library]
    subprocess.run(compiler, input=code.encode(), check=True)
    assert [problem in found for found in problems_of(library, library)] == [True] * bool(problem)
