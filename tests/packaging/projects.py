"""Copies of this project to build, install and publish."""

import json
import shutil
import subprocess
from pathlib import Path

from support import ROOT, optim, run_python

from tools.config import Config
from tools.toolchain import Target
from tools.variant import stable_name, write_variant

# The variant that the tests run on, and the GPUs that it is for.
VARIANT = Path(optim.__file__).parent
BACKEND = json.loads((VARIANT / "metadata.json").read_text())["backend"]
ARCHS = BACKEND.get("archs", [])


def copy_project(folder):
    for name in ("benchmarks", "csrc", "tools", "torch-ext"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in (".gitignore", "build.toml", "pyproject.toml", "CARD.md", "README.md", "LICENSE"):
        shutil.copy2(ROOT / name, folder)
    return folder


def copy_with_objects(folder):
    """The files keep their times, so a build of the copy compiles no kernel again."""
    objects = Path(".cache/objects", VARIANT.name.split("-", 3)[-1])
    shutil.copytree(ROOT / objects, copy_project(folder) / objects)
    return folder


def build(project):
    run_python("-m", "tools.build", *(["--arch", *ARCHS] if ARCHS else []), cwd=project)


def stand_in_variant(build, library, cuda, machine="x86_64", **metadata):
    """A variant as `make dist` writes it, around any file."""
    target = Target(Path(), machine, "c++", cuda)
    variant, name = build / stable_name(Config(), target), f"_{target.platform.replace('-', '_')}"
    write_variant(Config(), target, name, library, variant, **metadata)
    return variant


def commit_all(project):
    git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test", "--allow-empty"]):
        subprocess.run([*git, *command], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
