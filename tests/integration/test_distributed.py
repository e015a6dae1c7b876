"""Starts real ranks: over gloo on the CPU, and one over NCCL on a GPU."""

import pytest
from integration.run_scenarios import SCENARIOS
from support import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """Runs all scenarios for a number of ranks, once."""
    folder, results = tmp_path_factory.mktemp("checkpoints"), {}

    def run(device, ranks):
        if ranks != 2:
            run("cpu", 2 if ranks == 4 else 4)  # saves the checkpoints
        if (device, ranks) not in results:
            results[device, ranks] = torchrun(
                ranks,
                "integration.run_scenarios",
                device=device,
                check=False,
                SCENARIO_DEVICE=device,
                SCENARIO_FOLDER=str(folder),
            )
        return results[device, ranks]

    return run


@pytest.mark.parametrize(
    ("device", "ranks", "scenario"),
    [("cpu", ranks, scenario.__name__) for ranks, own in SCENARIOS.items() for scenario in own]
    + [
        pytest.param("cuda", 1, scenario.__name__, marks=pytest.mark.cuda)
        for scenario in SCENARIOS[1]
    ],
)
def test_scenario(launch, device, ranks, scenario):
    result = launch(device, ranks)
    assert f"passed {scenario}\n" in result.stdout, result.stderr[-8000:]
