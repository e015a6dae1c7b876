name: Release

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: DeterminateSystems/nix-installer-action@v16
      - uses: cachix/cachix-action@v16
        with:
          name: huggingface
      - name: Build
        run: nix run --no-update-lock-file .#build-and-copy
      # The bundle only links its variants, so each is rebuilt. Nix fails if a byte differs.
      - name: Rebuild and compare
        run: |
          for variant in build/torch*; do
            nix build --no-link ".#redistributable.$(basename "$variant")"
            nix build --no-link --rebuild ".#redistributable.$(basename "$variant")"
          done
      - uses: actions/upload-artifact@v4
        with:
          name: variants-${{ matrix.runner }}
          path: build/torch*

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          path: build
          merge-multiple: true
      - name: Publish
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          HUB_REPO: ${{ vars.HUB_REPO }}
        run: |
          pip install -r requirements/release.txt
          python -m tools.publish "${HUB_REPO:?set the repository variable HUB_REPO}"
