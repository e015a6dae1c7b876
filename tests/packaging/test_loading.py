"""It builds nothing, so the version matrix runs it with each release of `kernels`."""

import pytest
from hub_clients import load
from loopback_hub import Hub
from projects import BACKEND, VARIANT

from tools.variant import variant_files


@pytest.mark.slow
def test_this_kernels_loads_the_variant_from_a_hub(tmp_path):
    # The other variants are there by name alone, for the loader to choose among.
    files = {
        f"build/{path.relative_to(VARIANT.parent)}": path.read_bytes()
        for path in [*variant_files(VARIANT), *VARIANT.parent.glob("torch*/metadata.json")]
    }
    with Hub().start() as hub:
        hub.commit("v1", files)
        code = f"print(stepped(get(version=1, backend={BACKEND['type']!r})).__file__)"
        (loaded,) = load(hub, tmp_path, code)
    assert loaded.startswith(str(tmp_path))
