"""Trainers on real ranks, and reopened in new processes."""

import pytest
from integration.trainer_scenarios import SCENARIOS
from support import run_python, torchrun

pytestmark = [pytest.mark.callers, pytest.mark.slow, pytest.mark.xdist_group("trainer_ranks")]


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    """Runs the scenarios that have been selected, once."""
    tests = (item for item in request.session.items if item.originalname == "test_on_the_cpu")
    folder = tmp_path_factory.mktemp("trainers")
    run_python(
        "-m",
        "integration.run_trainers",
        *(test.callspec.params["name"] for test in tests if test.module is request.module),
        cwd=folder,
        CUDA_VISIBLE_DEVICES="",
        DS_ACCELERATOR="cpu",
        GLOO_SOCKET_IFNAME="lo",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
    )
    return folder


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_the_cpu(folder, name):
    if (outcome := (folder / name / "outcome").read_text()) != "passed":
        pytest.fail(outcome, pytrace=False)


@pytest.mark.cuda
def test_zero_on_a_gpu(tmp_path):
    torchrun(1, "integration.zero_scenario", device="cuda", cwd=tmp_path, DS_ACCELERATOR="cuda")
