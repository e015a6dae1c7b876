"""Several releases on one Hub, and the ways to choose among them."""

import json
from types import SimpleNamespace

import pytest
from hub_clients import KERNELS_COMMAND, PRELUDE, client, load, publish
from loopback_hub import REPO, Hub
from projects import build, copy_with_objects

pytestmark = [pytest.mark.packaging, pytest.mark.xdist_group("pinning")]


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """A Hub with v1, a newer v1 that has lost a sub-package, and v2."""
    project = copy_with_objects(tmp_path_factory.mktemp("project"))
    package, config = project / "torch-ext/fused_optim", project / "build.toml"
    original, locks = (package / "__init__.py").read_text(), {}
    retired = package / "_retired/__init__.py"
    retired.parent.mkdir()
    retired.touch()
    with Hub().start() as hub:
        for release in ("first", "newer", "second"):
            (package / "__init__.py").write_text(f"{original}RELEASE = {release!r}\n")
            if release == "second":
                config.write_text(config.read_text().replace("version = 1", "version = 2"))
            build(project)
            locks[release] = publish(hub, project, "--allow-local").stdout.splitlines()[-1]
            retired.unlink(missing_ok=True)
        commits = {name: json.loads(lock)[0]["lock"]["commit"] for name, lock in locks.items()}
        yield SimpleNamespace(hub=hub, locks=locks, commits=commits)


def test_a_release_is_one_commit_on_its_branch(releases):
    hub, commits = releases.hub, releases.commits
    with_variants = [sha for sha, files in hub.commits.items() if set(files) - {"README.md"}]
    assert with_variants == list(commits.values())
    assert (hub.branches["v1"], hub.branches["v2"]) == (commits["newer"], commits["second"])
    for branch in ("v2", "main"):
        assert f'get_kernel("{REPO}", version=2'.encode() in hub.files(branch)["README.md"]


def test_files_that_a_variant_lost_are_removed(releases):
    first, newer = (set(releases.hub.files(releases.commits[name])) for name in ("first", "newer"))
    library, module = sorted(first - newer)
    assert library.endswith(".so") and module.endswith("/_retired/__init__.py")
    assert sum(path.endswith(".so") for path in newer) == 1


def test_versions_and_commits_load_side_by_side(releases, tmp_path):
    modules = f"get(version=1), get(version=2), get(revision={releases.commits['first']!r})"
    code = f"print(*(stepped(module).RELEASE for module in [{modules}]))"
    assert load(releases.hub, tmp_path, code) == ["newer", "second", "first"]


def test_the_printed_lock_pins_a_commit(releases, tmp_path):
    lock = tmp_path / "kernels.lock"
    lock.write_text(releases.locks["first"])
    client(releases.hub, tmp_path, *KERNELS_COMMAND, "download", tmp_path)
    code = f"print(stepped(kernels.load_kernel({REPO!r}, lockfile=Path({str(lock)!r}))).RELEASE)"
    assert load(releases.hub, tmp_path, code, HF_HUB_OFFLINE="1") == ["first"]


def test_a_cached_kernel_outlasts_an_outage_only_offline(releases, tmp_path, monkeypatch):
    load(releases.hub, tmp_path, "get(version=1)")
    monkeypatch.setattr(releases.hub, "outage", 503)
    requests, code = len(releases.hub.requests), "print(stepped(get(version=1)).RELEASE)"
    assert load(releases.hub, tmp_path, code, HF_HUB_OFFLINE="1") == ["newer"]
    assert len(releases.hub.requests) == requests
    assert "503" in client(releases.hub, tmp_path, "-c", PRELUDE + code, check=False).stderr


def test_a_tampered_file_is_refused(releases, tmp_path):
    files = dict(releases.hub.files("v1"))
    files[next(path for path in files if path.endswith("/_ops.py"))] += b"# edited\n"
    with Hub().start() as hub:
        hub.commit("v1", files)
        result = client(hub, tmp_path, "-c", PRELUDE + "get(version=1)", check=False)
    assert result.returncode != 0
    assert "digest" in result.stderr and "_ops.py" in result.stderr
