"""Each way of installing from source gives a `fused_optim` that trains away from the checkout."""

import site

import pytest
from installed import assert_it_trains, new_environment
from projects import ARCHS, build, commit_all, copy_project, copy_with_objects
from support import run_python

pytestmark = [pytest.mark.packaging, pytest.mark.xdist_group("wheel")]


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    """A build directory in which the kernels are compiled already."""
    stage = tmp_path_factory.mktemp("stage")
    build(copy_with_objects(stage / "source"))
    return stage


def directory(project, _):
    return project


def wheel_from_sdist(project, pip):
    run_python("-m", "build", "--sdist", project, PYTHONPATH=None)
    pip("wheel", "--no-deps", "--wheel-dir", project, *project.glob("dist/*.tar.gz"))
    return next(project.glob("*.whl"))


def git_url(project, _):
    commit_all(project)
    return f"git+file://{project}"


@pytest.mark.parametrize("source", [directory, wheel_from_sdist, git_url])
def test_install_and_train(tmp_path, stage, source):
    python, packages = new_environment(tmp_path / "venv")
    # It sees this Python's torch and pip, which saves downloading them.
    (packages / "parent.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    )

    def pip(*arguments):
        options = {
            "FUSED_OPTIM_BUILD_DIR": str(stage),
            "FUSED_OPTIM_ARCH": " ".join(ARCHS) or "none",
        }
        run_python("-m", "pip", *arguments, cwd=tmp_path, python=python, PYTHONPATH=None, **options)

    def object_times():
        return {path: path.stat().st_mtime_ns for path in stage.rglob("*.o")}

    # A module of its own gives this build its own id, so it compiles the binding and links.
    project, before = copy_project(tmp_path / "project"), object_times()
    (project / "torch-ext/fused_optim/_origin.py").write_text(f"ORIGIN = {source.__name__!r}\n")
    pip("install", source(project, pip))
    compiled = [path.name for path, _ in object_times().items() - before.items()]
    assert compiled == ["torch_binding.cpp.o"]
    assert source.__name__ in (packages / "fused_optim/_origin.py").read_text()
    assert_it_trains(python)
