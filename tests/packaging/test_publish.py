"""What reaches a Hub from variants like the Nix builder's, and what is refused."""

import json
import shutil

import pytest
import torch
from hub_clients import KERNELS_COMMAND, client, publish
from loopback_hub import PAGE, READER, REPO, WRITER, Hub
from projects import VARIANT, commit_all, copy_project
from support import optim, run_python

from tools.variant import OLDEST_KERNELS, file_digests, read_metadata

pytestmark = pytest.mark.packaging

CU130 = "torch-stable-abi210-cu130-riscv64-linux"
CU132 = "torch-stable-abi210-cu132-riscv64-linux"
SOURCE = "https://git.example.invalid/fused-optim"


def add_nix_variant(project, name, commit, dirty=False):
    """The pinned builder writes provenance, but neither symbols.json nor kernels-minver."""
    variant = project / "build" / name
    shutil.copytree(VARIANT, variant, ignore=shutil.ignore_patterns("symbols.json", "__pycache__"))
    metadata = read_metadata(variant)
    del metadata["kernels-minver"]
    metadata["digest"]["files"] = file_digests(variant)
    source = {"commit": commit, "dirty": dirty}
    metadata["provenance"] = {"kernel-builder": {"version": "0.17.0"}, "kernel": source}
    (variant / "metadata.json").write_text(json.dumps(metadata))


def complete(project, check=True):
    return run_python("-m", "tools.complete", "--source", SOURCE, cwd=project, check=check)


def release_of(folder, *names):
    commit = commit_all(copy_project(folder))
    for name in names:
        add_nix_variant(folder, name, commit)
    complete(folder)
    return folder


def refusal(hub, project, *flags, token=WRITER):
    before = dict(hub.commits)
    result = publish(hub, project, *flags, token=token, check=False)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert hub.commits == before
    return result.stderr


def variants_on(hub, branch):
    return {path.split("/")[1] for path in hub.files(branch) if path.startswith("build/")}


@pytest.fixture
def hub():
    with Hub().start() as hub:
        yield hub


@pytest.fixture
def project(tmp_path):
    return release_of(tmp_path / "project", CU130)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A Hub with a release for this machine."""
    with Hub().start() as hub:
        publish(hub, release_of(tmp_path_factory.mktemp("project"), VARIANT.name))
        yield hub


@pytest.mark.xdist_group("published")
class TestTheHubsConventions:
    def test_the_card_is_on_main(self, published):
        assert list(published.files("main")) == ["README.md"]
        assert f'get_kernel("{REPO}", version=1'.encode() in published.files("main")["README.md"]

    def test_old_loaders_have_one_copy(self, published):
        platform = VARIANT.name.removeprefix("torch-stable-abi210-")
        assert variants_on(published, "v1") == {VARIANT.name, f"torch210-cxx11-{platform}"}

    def test_describe_api_lists_what_can_be_called(self, published, tmp_path):
        command = ["describe-api", REPO, "--trust-remote-code", "--json"]
        described = json.loads(client(published, tmp_path, *KERNELS_COMMAND, *command).stdout)
        expected = [name for name in optim.__all__ if callable(getattr(optim, name))]
        assert [function["name"] for function in described["functions"]] == expected

    def test_info_shows_the_source_and_the_oldest_loader(self, published, tmp_path):
        command = ["info", REPO, "--version", "1", "--json"]
        info = json.loads(client(published, tmp_path, *KERNELS_COMMAND, *command).stdout)
        assert (info["source"], info["kernels_minver"]) == (SOURCE, OLDEST_KERNELS)

    @pytest.mark.skipif(
        bool(torch.version.cuda) and not torch.cuda.is_available(),
        reason="with a CUDA build of torch, `kernels benchmark` needs a GPU",
    )
    def test_benchmarks_run_from_a_download(self, published, tmp_path):
        download = ["download", REPO, "--repo-type=kernel", "--revision=v1", "--local-dir=kernel"]
        client(published, tmp_path, "-m", "huggingface_hub.cli.hf", *download, cwd=tmp_path)
        command = ["benchmark", "./kernel", "--iterations=2", "--warmup=1", "--output=results"]
        client(published, tmp_path, *KERNELS_COMMAND, *command, cwd=tmp_path, PYTHONPATH=None)
        results = json.loads((tmp_path / "results").read_text())["results"]
        verified = {result["workload"] for result in results if result["verified"]}
        assert verified == {"AdamW.step", "SelectiveAdam.step"}

    def test_the_repository_is_not_a_model(self, published, tmp_path):
        """This is how `kernels` before 0.14 asks."""
        code = f"import huggingface_hub; huggingface_hub.list_repo_refs({REPO!r})"
        result = client(published, tmp_path, "-c", code, check=False)
        assert "RepositoryNotFoundError" in result.stderr


def test_no_variant_of_an_older_release_stays(hub, project, tmp_path):
    publish(hub, release_of(tmp_path / "older", CU130, CU132))
    assert f"remove {CU132}" in publish(hub, project).stdout
    assert variants_on(hub, "v1") == {path.name for path in project.glob("build/*")}


def test_a_release_of_more_than_a_page_is_replaced_whole(hub, project):
    older = {f"build/torch215-cxx11-cu130-riscv64-linux/{i}.py": b"" for i in range(PAGE + 1)}
    hub.commit("main", {})
    hub.commit("v1", older)
    publish(hub, project)
    assert not older.keys() & hub.files("v1").keys()
    assert sum("/tree/" in request for request in hub.requests) == 2


def test_a_platform_loses_its_last_variant_only_on_request(hub, project):
    others = {
        "torch-stable-abi210-cu126-riscv64-linux": "cu126-riscv64-linux",
        "torch-stable-abi210-cpu-riscv64-linux": "cpu-riscv64-linux",
        "torch-stable-abi-2.10-cuda-13.2-cpython-3.9-abi3-aarch64-linux": "cu132-aarch64-linux",
        "torch-universal": "torch-universal",
    }
    served = "torch-stable-abi-2.10-cuda-13.2-cpython-3.9-abi3-riscv64-linux"
    hub.commit("main", {})
    hub.commit("v1", {f"build/{name}/__init__.py": b"" for name in [*others, served]})
    assert f"users of {', '.join(sorted(others.values()))} would be left" in refusal(hub, project)
    publish(hub, project, "--allow-removal")
    assert variants_on(hub, "v1") == {path.name for path in project.glob("build/*")}


def test_a_name_that_the_loader_cannot_read_is_refused(hub, project):
    (project / "build" / CU130).rename(project / "build" / f"{CU130}-old")
    assert "would not load it by this name" in refusal(hub, project)


def test_a_signature_is_published_with_its_variant(hub, project):
    (project / "build" / CU130 / "metadata.json.sigstore").write_text("bundle")
    publish(hub, project)
    assert hub.files("v1")[f"build/{CU130}/metadata.json.sigstore"] == b"bundle"


def test_a_publish_that_comes_in_between_is_not_mixed_in(hub, project):
    theirs = {f"build/{CU132}/__init__.py": b""}
    hub.before_upload = lambda: hub.commit("v1", theirs)
    assert "the branch changed" in publish(hub, project, check=False).stderr
    assert hub.files("v1") == theirs


def test_an_older_version_leaves_the_card_on_main_alone(hub, project):
    for branch in ("main", "v2"):
        hub.commit(branch, {"README.md": b"version 2"})
    publish(hub, project)
    assert hub.files("main")["README.md"] == b"version 2" != hub.files("v1")["README.md"]


def test_a_variant_of_another_commit_is_refused(hub, project):
    add_nix_variant(project, CU132, "1" * 40)
    complete(project)
    assert "built from commit 1111111111" in refusal(hub, project)


def test_a_variant_with_uncommitted_changes_is_refused(hub, tmp_path):
    add_nix_variant(tmp_path, CU130, commit_all(copy_project(tmp_path)), dirty=True)
    complete(tmp_path)
    assert "uncommitted changes" in refusal(hub, tmp_path)


def test_an_uncommitted_card_is_refused(hub, project):
    (project / "CARD.md").write_text("edited")
    assert "uncommitted changes" in refusal(hub, project)


def test_a_local_build_is_published_only_alone_and_on_request(hub, project):
    shutil.copytree(VARIANT, project / "build" / VARIANT.name)
    assert "built for this machine alone" in refusal(hub, project, "--allow-local")
    for variant in project.glob("build/*riscv64*"):
        shutil.rmtree(variant)
    assert "built for this machine alone" in refusal(hub, project)


def test_a_variant_that_was_not_completed_is_refused(hub, project):
    add_nix_variant(project, CU132, "1" * 40)
    assert "run `make complete`" in refusal(hub, project)


@pytest.mark.parametrize("name", ["_ops.py", "extra.py"])
def test_a_wrong_digest_is_neither_published_nor_renewed(hub, project, name):
    (project / "build" / CU130 / name).write_text("# edited\n")
    assert f"the digest does not match {name}" in refusal(hub, project)
    assert f"the digest does not match {name}" in complete(project, check=False).stderr
    assert not hub.requests


@pytest.mark.parametrize(
    ("token", "message"),
    [
        (None, "found no Hugging Face token"),
        ("expired", "refused the token"),
        (READER, f"may not write to {REPO}"),
    ],
)
def test_a_token_that_cannot_write_is_explained(hub, project, token, message):
    assert message in refusal(hub, project, token=token)


def test_a_dry_run_needs_no_token_and_writes_nothing(hub, project):
    assert f"upload {CU130}" in publish(hub, project, "--dry-run", token=None).stdout
    assert {request.split()[0] for request in hub.requests} == {"GET"}
