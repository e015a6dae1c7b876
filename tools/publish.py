"""Makes build/ the whole content of branch v<version> of a kernel repository, in one commit."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import jinja2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from .config import Config
from .platforms import Platform
from .revision import source_revision
from .variant import check_digest, read_metadata, variant_files, variants_in

REPO_TYPE = "kernel"


def _check_variant(config: Config, variant: Path) -> None:
    try:
        Platform.of(variant.name)
    except ValueError as error:
        sys.exit(f"{variant.name}: `kernels` would not load it by this name ({error})")
    check_digest(variant)
    if (version := read_metadata(variant)["version"]) != config.version:
        sys.exit(f"{variant.name}: expected version {config.version}, got {version}")
    if not (variant / "symbols.json").exists():
        sys.exit(f"{variant.name}: has no symbols.json; run `make complete`")


def _check_revision(config: Config, variants: list[Path], allow_local: bool) -> None:
    """The variants, the card and the benchmarks must all come from one commit."""
    for variant in variants:
        built = read_metadata(variant).get("provenance", {}).get("kernel")
        if not built:
            # Nothing says what it was built from, so only alone is it sure to be of one revision.
            if allow_local and len(variants) == 1:
                return
            sys.exit(
                f"{variant.name}: built for this machine alone. Run `make clean dist`, or pass "
                "--allow-local to publish it, with no other variant, for machines like this one"
            )
        checkout = source_revision(config.root)
        if built["dirty"] or checkout["dirty"]:
            sys.exit("a release may hold no uncommitted changes; commit them and build again")
        if built["commit"] != checkout["commit"]:
            sys.exit(
                f"{variant.name}: built from commit {built['commit'][:10]}, but the checkout is "
                f"at {checkout['commit'][:10]}; build it again or remove it"
            )


def _card(config: Config, repo: str) -> bytes:
    template = jinja2.Template((config.root / "CARD.md").read_text(), trim_blocks=True)
    card = template.render(repo_id=repo, version=config.version, license=config.license.lower())
    return f"{card}\n".encode()


def _files_to_upload(config: Config, variants: list[Path]) -> dict[str, Path]:
    paths = [path for variant in variants for path in variant_files(variant)]
    paths += sorted(config.root.glob("benchmarks/benchmark*.py"))
    return {path.relative_to(config.root).as_posix(): path for path in paths}


def _branch_heads(api: HfApi, repo: str) -> dict[str, str]:
    try:
        refs = api.list_repo_refs(repo, repo_type=REPO_TYPE)
    except RepositoryNotFoundError:
        return {}  # a dry run has not created it
    return {branch.name: branch.target_commit for branch in refs.branches}


def _check_removal(removed: set[str], names: set[str]) -> None:
    ours, unserved = {Platform.of(name) for name in names}, set()
    for name in removed:
        try:
            old = Platform.of(name)
        except ValueError:
            unserved.add(name)  # a later `kernels` may know whom it serves
            continue
        if not any(platform.serves(old) for platform in ours):
            unserved.add(str(old))
    if unserved:
        sys.exit(
            f"users of {', '.join(sorted(unserved))} would be left with no variant. "
            "Build those too, or pass --allow-removal"
        )


def publish(config: Config, args: argparse.Namespace) -> None:
    api, repo, branch = HfApi(), args.repo, f"v{config.version}"
    variants = variants_in(config.root / "build") or sys.exit("build/ is empty; run `make dist`")
    for variant in variants:
        _check_variant(config, variant)
    _check_revision(config, variants, args.allow_local)
    if not args.dry_run:
        if not get_token():
            sys.exit("found no Hugging Face token; run `hf auth login` or set HF_TOKEN")
        api.create_repo(repo, repo_type=REPO_TYPE, private=args.private or None, exist_ok=True)
        api.create_branch(repo, branch=branch, repo_type=REPO_TYPE, exist_ok=True)

    heads, files = _branch_heads(api, repo), _files_to_upload(config, variants)
    head = heads.get(branch)
    published = api.list_repo_files(repo, revision=head, repo_type=REPO_TYPE) if head else []
    # A variant that stayed would serve old code to whoever it suits best.
    stale = [p for p in published if p.startswith(("build/", "benchmarks/")) and p not in files]
    names = {variant.name for variant in variants}
    removed = {path.split("/")[1] for path in stale if path.startswith("build/torch")} - names
    for verb, subjects in (("upload", names), ("remove", removed)):
        print("".join(f"{verb} {subject}\n" for subject in sorted(subjects)), end="")
    if not args.allow_removal:
        _check_removal(removed, names)
    if args.dry_run:
        print(f"Dry run: nothing was written to {branch} of {repo}.")
        return

    card = _card(config, repo)
    commit = api.create_commit(
        repo,
        [
            CommitOperationAdd("README.md", card),
            *(CommitOperationAdd(*item) for item in files.items()),
            *map(CommitOperationDelete, stale),
        ],
        commit_message=f"Publish {len(variants)} variants",
        revision=branch,
        parent_commit=head,  # fails if another publish came in between
        repo_type=REPO_TYPE,
    ).oid
    # The repository's page shows main, which describes the newest version.
    if f"v{config.version + 1}" not in heads:
        api.upload_file(
            path_or_fileobj=card, path_in_repo="README.md", repo_id=repo, repo_type=REPO_TYPE
        )
    lock = [
        {"dependency": {"repo-id": repo, "version": config.version}, "lock": {"commit": commit}}
    ]
    print(f"Published {branch} of {repo} as commit {commit}. For kernels.lock:\n{json.dumps(lock)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repo", help="such as your-org/fused-optim")
    parser.add_argument("--dry-run", action="store_true", help="check and list, but write nothing")
    parser.add_argument("--private", action="store_true", help="if the repository is new")
    parser.add_argument("--allow-local", action="store_true", help="accept `make build`'s variant")
    parser.add_argument(
        "--allow-removal", action="store_true", help="even if a platform loses its last variant"
    )
    args = parser.parse_args()
    try:
        publish(Config(), args)
    except HfHubHTTPError as error:
        advice = {
            401: "the Hub refused the token; run `hf auth login` or set HF_TOKEN",
            403: f"the token may not write to {args.repo}. It needs write access, "
            "and the Hub must have approved the organisation for kernel repositories",
            412: "the branch changed during the upload, so nothing was published; try again",
        }
        sys.exit(advice.get(error.response.status_code, f"the Hub failed: {error}"))


if __name__ == "__main__":
    main()
