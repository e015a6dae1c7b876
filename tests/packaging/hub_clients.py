"""Runs the real huggingface_hub and kernels against a loopback Hub."""

from loopback_hub import REPO, WRITER
from support import run_python

KERNELS_COMMAND = ("-c", "from kernels._internals.cli import main; main()")

PRELUDE = f"""
from pathlib import Path
import kernels, torch

def get(**pin):
    return kernels.get_kernel({REPO!r}, trust_remote_code=True, **pin)

def stepped(module):
    weight = torch.ones(3)
    weight.grad = torch.ones(3)
    module.Adam([weight], lr=0.25).step()
    torch.testing.assert_close(weight, torch.full((3,), 0.75))
    return module
"""


def client(hub, home, *arguments, token=None, **options):
    return run_python(
        *arguments,
        **{"HF_HUB_OFFLINE": None, **options},
        **dict.fromkeys(["LOCAL_KERNELS", "KERNELS_CACHE", "HF_HUB_CACHE", "HF_TOKEN_PATH"]),
        HF_ENDPOINT=hub.url,
        HF_HOME=str(home),
        HF_TOKEN=token,
        HF_HUB_DISABLE_XET="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        NO_PROXY="127.0.0.1",
    )


def publish(hub, project, *flags, token=WRITER, check=True):
    command = ["-m", "tools.publish", REPO, *flags]
    return client(hub, project / ".cache/home", *command, token=token, cwd=project, check=check)


def load(hub, home, code, **options):
    return client(hub, home, "-c", PRELUDE + code, **options).stdout.split()
