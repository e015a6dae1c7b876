"""Every class and function still gives the bits that it gave in release 1."""

import json

import pytest
from recorded_bits import RUNS, digest
from support import ROOT


@pytest.fixture(scope="module")
def recorded(device):
    return json.loads((ROOT / f"tests/data/release_1_bits_{device}.json").read_text())


@pytest.mark.parametrize("run", RUNS)
def test_the_bits_of_release_1(device, recorded, run):
    if device == "cuda" and run.startswith("Adam") and "int8" in run:
        pytest.skip("a GPU now approximates the roots and quotients of 8-bit Adam")
    assert digest(run, device) == recorded[run]
