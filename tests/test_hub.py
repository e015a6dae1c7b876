"""Publishing and pinning, with the real huggingface_hub and kernels against a loopback Hub."""

import contextlib
import json
import shutil
from types import SimpleNamespace

import pytest
from loopback_hub import READER, WRITER, Hub
from support import ROOT, copy_project, run_python

pytestmark = [pytest.mark.packaging, pytest.mark.xdist_group("hub")]

PRELUDE = """
from pathlib import Path
import kernels, torch

def get(**pin):
    return kernels.get_kernel("org/fused-optim", trust_remote_code=True, **pin)

def report(*modules):
    for module in modules:
        weight = torch.ones(3)
        weight.grad = torch.ones(3)
        module.Adam([weight], lr=0.25).step()
        torch.testing.assert_close(weight, torch.full((3,), 0.75))
        print(module.RELEASE)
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
    command = ["-m", "tools.publish", "org/fused-optim", *flags]
    return client(hub, project / "home", *command, token=token, cwd=project, check=check)


def load(hub, home, code, **options):
    return client(hub, home, "-c", PRELUDE + code, **options).stdout.split()


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """A Hub with v1, a newer v1 that has lost a file, and v2."""
    project = copy_project(tmp_path_factory.mktemp("project"))
    with contextlib.suppress(FileNotFoundError):  # saves compiling
        shutil.copytree(ROOT / ".cache/objects", project / ".cache/objects")
    package, config = project / "torch-ext/fused_optim", project / "build.toml"
    original, locks = (package / "__init__.py").read_text(), {}
    (package / "_retired.py").touch()
    with Hub().start() as hub:
        for release in ("first", "newer", "second"):
            (package / "__init__.py").write_text(f"{original}RELEASE = {release!r}\n")
            if release == "second":
                config.write_text(config.read_text().replace("version = 1", "version = 2"))
            run_python("-m", "tools.build", cwd=project)
            locks[release] = publish(hub, project, "--allow-local").stdout.splitlines()[-1]
            (package / "_retired.py").unlink(missing_ok=True)
        commits = {name: json.loads(lock)[0]["lock"]["commit"] for name, lock in locks.items()}
        yield SimpleNamespace(hub=hub, project=project, locks=locks, commits=commits)


def test_a_release_is_one_commit_on_its_branch(releases):
    hub, commits = releases.hub, releases.commits
    assert list(hub.commits)[1:] == list(commits.values())
    assert (hub.branches["v1"], hub.branches["v2"]) == (commits["newer"], commits["second"])
    assert b'get_kernel("org/fused-optim", version=2' in hub.files("v2")["README.md"]


def test_files_that_a_variant_lost_are_removed(releases):
    first, newer = (set(releases.hub.files(releases.commits[name])) for name in ("first", "newer"))
    assert sorted(path.rsplit(".")[-1] for path in first - newer) == ["py", "so"]
    assert sum(path.endswith(".so") for path in newer) == 1


def test_other_variants_are_kept(releases):
    other = "build/torch-stable-abi210-cpu-riscv64-linux/__init__.py"
    with Hub().start() as hub:
        hub.commit("main", {})
        hub.commit("v2", {other: b""})
        assert "keep torch-stable" in publish(hub, releases.project, "--allow-local").stdout
        assert other in hub.files("v2")


def test_versions_and_commits_load_side_by_side(releases, tmp_path):
    code = f"report(get(version=1), get(version=2), get(revision={releases.commits['first']!r}))"
    assert load(releases.hub, tmp_path, code) == ["newer", "second", "first"]


def test_the_printed_lock_pins_a_commit(releases, tmp_path):
    lock = tmp_path / "kernels.lock"
    lock.write_text(releases.locks["first"])
    download = "import sys; from kernels._internals.cli import main; sys.exit(main())"
    client(releases.hub, tmp_path, "-c", download, "download", tmp_path)
    code = f"report(kernels.load_kernel('org/fused-optim', lockfile=Path({str(lock)!r})))"
    assert load(releases.hub, tmp_path, code, HF_HUB_OFFLINE="1") == ["first"]


def test_a_cached_kernel_loads_offline(releases, tmp_path):
    load(releases.hub, tmp_path, "get(version=1)")
    requests = len(releases.hub.requests)
    assert load(releases.hub, tmp_path, "report(get(version=1))", HF_HUB_OFFLINE="1") == ["newer"]
    assert len(releases.hub.requests) == requests


def test_a_tampered_file_is_refused(releases, tmp_path):
    files = dict(releases.hub.files("v1"))
    files[next(path for path in files if path.endswith("_adam.py"))] += b"# edited\n"
    with Hub().start() as hub:
        hub.commit("v1", files)
        result = client(hub, tmp_path, "-c", PRELUDE + "get(version=1)", check=False)
    assert result.returncode != 0
    assert "digest" in result.stderr and "_adam.py" in result.stderr


def test_a_dry_run_needs_no_token_and_writes_nothing(releases):
    with Hub().start() as hub:
        result = publish(hub, releases.project, "--allow-local", "--dry-run", token=None)
    assert "upload torch-stable-abi210" in result.stdout
    assert all(request.startswith("GET") for request in hub.requests)


@pytest.mark.parametrize(
    ("flags", "token", "message"),
    [
        (["--allow-local"], None, "found no Hugging Face token"),
        (["--allow-local"], "expired", "refused the token"),
        (["--allow-local"], READER, "may not write to org/fused-optim"),
        ([], WRITER, "built for this machine alone"),
    ],
)
def test_publishing_says_why_it_cannot(releases, flags, token, message):
    with Hub().start() as hub:
        result = publish(hub, releases.project, *flags, token=token, check=False)
    assert result.returncode == 1 and message in result.stderr
    assert "Traceback" not in result.stderr and not hub.commits


@pytest.mark.parametrize("name", ["_adam.py", "extra.py"])
def test_a_wrong_digest_is_not_published(releases, tmp_path, name):
    shutil.copytree(releases.project, tmp_path, dirs_exist_ok=True)
    (next(tmp_path.glob("build/torch*")) / name).write_text("# edited\n")
    with Hub().start() as hub:
        result = publish(hub, tmp_path, "--allow-local", check=False)
    assert result.returncode == 1 and f"the digest does not match {name}" in result.stderr
    assert not hub.requests
