"""Makes .venv and installs sets of requirements/ in it. It uses the standard library alone.

If the Python that runs this has torch, the environment sees that Python's packages.
"""

from __future__ import annotations

import hashlib
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin/python"

# torch's wheels require one release of cuda-toolkit, so nvcc must come from that one too.
_PRINT_MISSING_NVCC = """
from tools.toolchain import Nvcc, Torch
found = Torch.find()
if found.gpus and found.cuda.startswith("13.") and not Nvcc.find(found):
    print(f"cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]=={found.cuda}.*")
"""


def _create() -> None:
    if Path(sys.prefix).resolve() == VENV.resolve():
        return
    has_torch = importlib.util.find_spec("torch") is not None
    inherited = [
        path for path in sys.path if has_torch and path.endswith(("site-packages", "dist-packages"))
    ]
    origin, stamp = repr((sys.prefix, sys.version, inherited)), VENV / "origin"
    if stamp.exists() and stamp.read_text() == origin:
        return
    if not stamp.exists() and (VENV / "bin/pip").exists():
        return  # made by hand, so not ours to replace
    shutil.rmtree(VENV, ignore_errors=True)
    # Debian's Python cannot put pip in an environment unless python3-venv is installed.
    inherits_pip = has_torch and importlib.util.find_spec("pip") is not None
    subprocess.run(
        [sys.executable, "-m", "venv", *(["--without-pip"] if inherits_pip else []), VENV],
        check=True,
    )
    (packages,) = VENV.glob("lib/python*/site-packages")
    (packages / "inherited.pth").write_text(
        "".join(f"import site; site.addsitedir({path!r})\n" for path in inherited)
    )
    stamp.write_text(origin)


def _pip_install(*arguments: str | Path) -> None:
    # pip would report as an error what the no-deps sets leave out on purpose, such as torchvision.
    options = ["--quiet", "--no-warn-conflicts"]
    subprocess.run([PYTHON, "-m", "pip", "install", *options, *arguments], check=True)


def _torch_constraint() -> Path:
    """With it, pip fails where it would otherwise replace the torch that is to be tested."""
    code = "import importlib.metadata as m; print('torch==' + m.version('torch'))"
    constraint = VENV / "constraint.txt"
    constraint.write_bytes(subprocess.check_output([PYTHON, "-c", code]))
    return constraint


def _install(name: str) -> None:
    requirements = ROOT / "requirements" / f"{name}.txt"
    # One set may include another, so a change to any of them counts.
    contents = b"".join(path.read_bytes() for path in sorted(requirements.parent.glob("*.txt")))
    stamp = VENV / f"{name}-{hashlib.sha256(contents).hexdigest()[:12]}.installed"
    if stamp.exists():
        return
    print(f"Installing {requirements.relative_to(ROOT)} in {VENV.name}", flush=True)
    if name == "build":
        has_torch = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"
        if subprocess.run([PYTHON, "-c", has_torch]).returncode:
            _pip_install("-r", ROOT / "requirements/torch.txt")
    no_deps = ["--no-deps"] if name.endswith("no-deps") else []
    _pip_install(*no_deps, "--constraint", _torch_constraint(), "-r", requirements)
    if name == "build":
        missing = subprocess.check_output([PYTHON, "-c", _PRINT_MISSING_NVCC], cwd=ROOT, text=True)
        if missing:
            _pip_install(missing.strip())
    stamp.touch()


if __name__ == "__main__":
    _create()
    for requested in ["build", *sys.argv[1:]]:
        _install(requested)
