"""Which variant of a release each torch gets, by the real loader's rules."""

import itertools
import platform

import pytest
import torch
from projects import stand_in_variant

from tools.pinned import LIBRARIES
from tools.variant import variants_in

# The version matrix lacks what the other tools import, so the tests import those themselves.
pytestmark = pytest.mark.packaging

REVISION = {"commit": "1" * 40, "dirty": False}


@pytest.fixture
def library(tmp_path):
    (tmp_path / "library.so").touch()
    return tmp_path / "library.so"


def chosen(monkeypatch, names, machine, cuda):
    from kernels._internals.variants import parse_variant, resolve_variant

    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    variant, _ = resolve_variant([parse_variant(name) for name in names])
    return variant and variant.variant_str


def test_a_release_serves_each_torch_with_under_a_thousand_files(tmp_path, library, monkeypatch):
    from tools.complete import copy_for_old_loaders

    build = tmp_path / "build"
    for pins in LIBRARIES.values():
        copy_for_old_loaders(stand_in_variant(build, library, pins.cuda, pins.machine))
    assert sum(path.is_file() for path in build.rglob("*")) < 1000

    names = [variant.name for variant in variants_in(build)]
    for machine, cuda, compute in [
        ("x86_64", None, "cpu"),
        ("x86_64", "12.6", "cu126"),
        ("x86_64", "12.8", "cu128"),
        ("x86_64", "12.9", "cu128"),
        ("x86_64", "13.0", "cu130"),
        ("x86_64", "13.2", "cu130"),
        ("aarch64", None, "cpu"),
    ]:
        expected = f"torch-stable-abi210-{compute}-{machine}-linux"
        assert chosen(monkeypatch, names, machine, cuda) == expected


def test_a_platform_serves_whom_the_loader_gives_it_to(monkeypatch):
    from tools.platforms import Platform

    systems = list(itertools.product(["x86_64", "aarch64"], [None, "12.6", "12.8", "13.0"]))

    def names(machine, cuda):
        old, new = (f"cu{cuda.replace('.', '')}", f"cuda-{cuda}") if cuda else ("cpu", "cpu")
        return [
            f"torch-stable-abi210-{old}-{machine}-linux",
            f"torch-stable-abi-2.10-{new}-cpython-3.9-abi3-{machine}-linux",
        ]

    for ours, theirs in itertools.product(systems, repeat=2):
        for name, other in itertools.product(names(*ours), names(*theirs)):
            loads = chosen(monkeypatch, [name], *theirs) == name
            assert Platform.of(name).serves(Platform.of(other)) == loads, (name, other)


@pytest.mark.parametrize("python", ["3.12-abi3", "3.15-abi3t"])
def test_a_variant_for_fewer_pythons_replaces_no_other(python):
    from tools.platforms import Platform

    narrow = Platform.of(f"torch-stable-abi-2.10-cpu-cpython-{python}-x86_64-linux")
    usual = Platform.of("torch-stable-abi210-cpu-x86_64-linux")
    assert not narrow.serves(usual)
    assert usual.serves(narrow) == python.endswith("abi3")


def test_building_one_library_removes_what_the_loader_would_wrongly_prefer(tmp_path, library):
    from tools.dist import remove_superseded

    def variant(cuda, revision):
        return stand_in_variant(tmp_path, library, cuda, provenance={"kernel": revision})

    older = {**REVISION, "commit": "2" * 40}
    kept = [variant("12.8", REVISION), variant("13.0", older)]
    variant("12.9", older)
    remove_superseded(variant("12.6", REVISION), REVISION)
    assert variants_in(tmp_path) == kept
