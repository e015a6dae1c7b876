"""build.toml, the build command, and the versions that a release covers."""

import pytest
from support import ROOT, private_module, run_python

from tools.config import Config
from tools.matrix import MATRIX
from tools.variant import OLDEST_KERNELS

pytestmark = pytest.mark.packaging


def test_upstream_parser_accepts_build_toml():
    from kernels._rust import Build

    assert sorted(map(str, Build.open(ROOT).general.backends)) == ["cpu", "cuda"]


def test_build_toml_lists_every_source():
    """Nix copies only what is listed, so a missing header would fail there alone."""
    cpu, cuda = ({source.path for source in Config().sources(name)} for name in ("cpu", "cuda"))
    present = {str(path.relative_to(ROOT)) for path in ROOT.glob("csrc/**/*.*")}
    assert cuda == present | {str(path.relative_to(ROOT)) for path in ROOT.glob("torch-ext/*.*")}
    shared = {path for path in cuda if not path.startswith(("csrc/cuda/", "csrc/hopper/"))}
    assert cpu == {path for path in shared if not path.endswith(".cu")}
    assert set(Config().sources("cpu")) <= set(Config().sources("cuda"))


def test_the_matrix_covers_what_a_release_claims():
    tested = private_module("_torch_internals")._VERSIONS_WITH_KNOWN_LAYOUT
    assert tuple(row.torch.rsplit(".", 1)[0] for row in MATRIX) == tested
    assert OLDEST_KERNELS in {row.kernels for row in MATRIX}


def test_code_for_a_newer_gpu_is_refused(tmp_path):
    """Otherwise `make test PTX=...` would pass on a machine that runs none of that code."""
    result = run_python("-m", "tools.build", "--ptx", "99.0", "--output", tmp_path, check=False)
    assert result.returncode == 1 and "needs a GPU at least as new" in result.stderr
