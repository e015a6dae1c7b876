"""Which of the prebuilt wheel's libraries each torch gets, with empty libraries as stand-ins."""

import runpy
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
from projects import stand_in_variant

from tools.config import Config
from tools.pinned import LIBRARIES

pytestmark = [
    pytest.mark.packaging,
    pytest.mark.xdist_group("choice"),
    pytest.mark.filterwarnings("error::UserWarning"),
]


def unpacked_wheel(folder, cudas):
    from tools.prebuilt_wheel import write_wheel  # the version matrix lacks what this imports

    library = folder / "empty.so"
    subprocess.run(["c++", "-shared", "-x", "c++", "-", "-o", library], input=b"", check=True)
    variants = [stand_in_variant(folder / "build", library, cuda) for cuda in cudas]
    with zipfile.ZipFile(write_wheel(Config(), variants, folder)) as archive:
        archive.extractall(folder)
    return folder / "fused_optim"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    cudas = [pins.cuda for pins in LIBRARIES.values() if pins.machine == "x86_64"]
    return unpacked_wheel(tmp_path_factory.mktemp("wheel"), cudas)


@pytest.fixture
def load(monkeypatch):
    def load(package, version="2.10.0", gpus=1, **built_for):
        monkeypatch.setattr(torch, "__version__", version)
        for name in ("cuda", "hip", "xpu"):
            monkeypatch.setattr(torch.version, name, built_for.get(name))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.ops, "loaded_libraries", set())
        module = runpy.run_path(package / "_ops.py")
        (loaded,) = torch.ops.loaded_libraries
        name = Path(loaded).name.removesuffix(".abi3.so")
        assert module["ops"] is getattr(torch.ops, name)
        assert module["add_op_namespace_prefix"]("step") == f"{name}::step"
        return name.split("_")[1]

    return load


@pytest.mark.parametrize(
    ("version", "cuda", "expected"),
    [
        ("2.13.0+cpu", None, "cpu"),
        ("2.10.0+cu126", "12.6", "cu126"),
        ("2.10.0+cu128", "12.8", "cu128"),
        ("2.11.0+cu129", "12.9", "cu128"),
        ("2.10.0a0+b558c986e8.nv25.11", "13.0", "cu130"),
        ("2.16.0+cu132", "13.2", "cu130"),
        ("3.0.0.dev20280101", "13.10", "cu130"),
    ],
)
def test_each_torch_gets_its_library(load, package, version, cuda, expected):
    assert load(package, version, cuda=cuda) == expected


@pytest.mark.parametrize("cuda", ["11.8", "12.4", "14.0"])
def test_another_cuda_gets_the_cpus_library_and_a_warning_if_there_is_a_gpu(load, package, cuda):
    assert load(package, cuda=cuda, gpus=0) == "cpu"
    with pytest.warns(UserWarning, match=f"built for CUDA {cuda}, .*CUDA 12.8.* CPU tensors alone"):
        assert load(package, cuda=cuda) == "cpu"


@pytest.mark.parametrize(
    ("described", "message"),
    [
        ({"version": "2.9.1+cu128", "cuda": "12.8"}, "torch 2.10 or newer, but this is torch 2.9"),
        ({"hip": "7.1.25424"}, "built for ROCm"),
        ({"xpu": "20250301"}, "built for XPU"),
    ],
)
def test_a_torch_that_cannot_be_served_is_told_why(load, package, described, message):
    with pytest.raises(ImportError, match=message):
        load(package, **described)


def test_a_wheel_without_the_cpus_library_says_what_it_has(load, tmp_path):
    with pytest.raises(ImportError, match="built for the CPU, .* only for CUDA 13.0"):
        load(unpacked_wheel(tmp_path, ["13.0"]))
