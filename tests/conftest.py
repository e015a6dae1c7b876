import importlib.metadata
import os
import platform
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from kernels import get_kernel

ROOT = Path(__file__).parent.parent

# Here and not in pyproject.toml, which `nix run .#ci-test` does not copy.
MARKERS = (
    "cuda: needs a GPU",
    "callers: runs other packages' code",
    "kernels_ci: what `nix run .#ci-test` runs",
    "large: needs tens of gigabytes",
    "packaging: builds, publishes or installs the package",
    "slow: starts processes, compiles or runs for long",
)

os.environ.setdefault("LOCAL_KERNELS", f"org/fused-optim={ROOT}")

# Workers that each use every core spend their time waiting for one another.
torch.set_num_threads(
    max(1, torch.get_num_threads() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
    max_examples=int(os.environ.get("FUSED_OPTIM_EXAMPLES", 300)),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


def pytest_report_header():
    variant = Path(get_kernel("org/fused-optim", version=1).__file__).parent.name
    kernels = importlib.metadata.version("kernels")
    return f"testing: {platform.python_version()} | {torch.__version__} | {kernels} | {variant}"


def pytest_ignore_collect(collection_path, config):
    """The other modules import what `nix run .#ci-test` does not have."""
    if config.option.markexpr == "kernels_ci" and collection_path.name != "test_smoke.py":
        return True


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="each option on each optimizer")


def _shared_out(items):
    """AdamW and SelectiveAdam have all cases of a test. The other rows of table.py take turns."""
    cases, turns, kept = defaultdict(list), Counter(), []
    for item in items:
        given = getattr(getattr(item, "callspec", None), "params", {})
        label = getattr(given.get("row"), "label", "AdamW")
        cases[item.nodeid.partition("[")[0], given.get("device"), label].append(item)
    for (test, device, label), own in cases.items():
        share = len(own) if label in ("AdamW", "SelectiveAdam") else max(2, len(own) // 4)
        first = turns[test, device] % len(own)
        kept += (own[first:] + own[:first])[:share]
        turns[test, device] += share
    return set(kept)


def pytest_collection_modifyitems(config, items):
    is_chosen = config.option.keyword or any("[" in argument for argument in config.args)
    if not (config.getoption("--every-case") or is_chosen):
        kept = _shared_out(items)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))
