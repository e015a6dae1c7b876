import importlib.metadata
import os
import platform
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from loopback_hub import Hub

ROOT = Path(__file__).parent.parent
KERNELS = importlib.metadata.version("kernels")

os.environ.setdefault("LOCAL_KERNELS", f"org/fused-optim={ROOT}")

# kernels 0.12 ignores that variable, so it gets build/ from a loopback Hub, which workers share.
if KERNELS.startswith("0.12.") and "PYTEST_XDIST_WORKER" not in os.environ:
    _hub, _cache = Hub().start(), tempfile.TemporaryDirectory()
    _files = ROOT.glob(f"build/torch{''.join(torch.__version__.split('.')[:2])}-*/*.*")
    _hub.commit("v1", {str(path.relative_to(ROOT)): path.read_bytes() for path in _files})
    os.environ.update(HF_ENDPOINT=_hub.url, KERNELS_CACHE=_cache.name, HF_HUB_OFFLINE="0")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

# Workers that each use every core spend their time waiting for one another.
torch.set_num_threads(
    max(1, torch.get_num_threads() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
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


def pytest_report_header():
    from support import optim

    variant = Path(optim.__file__).parent.name
    return f"testing: {platform.python_version()} | {torch.__version__} | {KERNELS} | {variant}"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))
