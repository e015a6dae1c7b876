"""Uploads build/ and the card to branch v<version> of a kernel repository, in one commit."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import jinja2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError

from .config import Config
from .variant import file_digests, read_metadata, variant_files, variants_in

REPO_TYPE = "kernel"


def _check_variant(variant: Path, version: int, allow_local: bool) -> None:
    try:
        metadata = read_metadata(variant)
        recorded, actual = metadata["digest"]["files"], file_digests(variant)
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"{variant.name}: expected a metadata.json with a digest ({error!r})")
    if wrong := sorted(
        name for name in {*recorded, *actual} if recorded.get(name) != actual.get(name)
    ):
        sys.exit(f"{variant.name}: the digest does not match {', '.join(wrong)}; build it again")
    if metadata["version"] != version:
        sys.exit(f"{variant.name}: expected version {version}, got {metadata['version']}")
    if "_local_" in metadata["id"] and not allow_local:
        sys.exit(
            f"{variant.name}: built for this machine alone. "
            "Run `make dist`, or pass --allow-local for machines like this one"
        )


def _files_to_upload(config: Config, variants: list[Path], repo: str) -> dict[str, Path | bytes]:
    template = jinja2.Template((config.root / "CARD.md").read_text(), trim_blocks=True)
    card = template.render(repo_id=repo, version=config.version, license=config.license.lower())
    paths = [path for variant in variants for path in variant_files(variant)]
    files = {path.relative_to(config.root).as_posix(): path for path in paths}
    return {"README.md": f"{card}\n".encode(), **files}


def _published_files(api: HfApi, repo: str, branch: str) -> list[str]:
    try:
        return api.list_repo_files(repo, revision=branch, repo_type=REPO_TYPE)
    except (RepositoryNotFoundError, RevisionNotFoundError):
        return []


def publish(config: Config, args: argparse.Namespace) -> None:
    api, repo, branch = HfApi(), args.repo, f"v{config.version}"
    variants = variants_in(config.root / "build") or sys.exit("build/ is empty; run `make dist`")
    for variant in variants:
        _check_variant(variant, config.version, args.allow_local)
    if not args.dry_run:
        if not get_token():
            sys.exit("found no Hugging Face token; run `hf auth login` or set HF_TOKEN")
        api.create_repo(repo, repo_type=REPO_TYPE, private=args.private or None, exist_ok=True)
        api.create_branch(repo, branch=branch, repo_type=REPO_TYPE, exist_ok=True)

    files, names = _files_to_upload(config, variants, repo), {variant.name for variant in variants}
    published = _published_files(api, repo, branch)
    owners = {path: path.split("/")[1] for path in published if path.startswith("build/")}
    stale = [path for path, owner in owners.items() if owner in names and path not in files]
    kept = set(owners.values()) - names
    for verb, subjects in (("upload", names), ("delete", stale), ("keep", kept)):
        print("".join(f"{verb} {subject}\n" for subject in sorted(subjects)), end="")
    if args.dry_run:
        print(f"Dry run: nothing was written to {branch} of {repo}.")
        return

    commit = api.create_commit(
        repo,
        [
            *(CommitOperationAdd(*item) for item in files.items()),
            *map(CommitOperationDelete, stale),
        ],
        commit_message=f"Publish {len(variants)} variants",
        revision=branch,
        repo_type=REPO_TYPE,
    ).oid
    lock = [
        {"dependency": {"repo-id": repo, "version": config.version}, "lock": {"commit": commit}}
    ]
    print(f"Published {branch} of {repo} as commit {commit}. For kernels.lock:\n{json.dumps(lock)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repo", help="such as your-org/fused-optim")
    parser.add_argument("--dry-run", action="store_true", help="check and list, but write nothing")
    parser.add_argument("--private", action="store_true", help="if the repository is new")
    parser.add_argument("--allow-local", action="store_true", help="accept `make build`'s variants")
    args = parser.parse_args()
    try:
        publish(Config(), args)
    except HfHubHTTPError as error:
        advice = {
            401: "the Hub refused the token; run `hf auth login` or set HF_TOKEN",
            403: f"the token may not write to {args.repo}. It needs write access, "
            "and the Hub must have approved the organisation for kernel repositories",
        }
        sys.exit(advice.get(error.response.status_code, f"the Hub failed: {error}"))


if __name__ == "__main__":
    main()
