name: Release

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  list:
    runs-on: ubuntu-24.04
    outputs:
      variants: ${{ steps.list.outputs.variants }}
    steps:
      - uses: actions/checkout@v4
      - uses: DeterminateSystems/nix-installer-action@v16
      - id: list
        run: |
          variants=$(nix eval --no-update-lock-file --json .#packages --apply \
            'systems: builtins.concatMap (packages: packages.variants) (builtins.attrValues systems)')
          echo "variants=$variants" >> "$GITHUB_OUTPUT"

  # A job for each variant, because a runner's disk does not hold several CUDA toolkits.
  build:
    needs: list
    strategy:
      matrix:
        variant: ${{ fromJSON(needs.list.outputs.variants) }}
    runs-on: ${{ contains(matrix.variant, 'aarch64') && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    env:
      VARIANT: ${{ matrix.variant }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/hostedtoolcache
      - uses: DeterminateSystems/nix-installer-action@v16
      - uses: cachix/cachix-action@v16
        with:
          name: huggingface
      - name: Build
        run: |
          nix build --no-update-lock-file --print-build-logs ".#redistributable.$VARIANT"
          cp -rL --no-preserve=mode "result/$VARIANT" build/
      - name: Check that the CPU kernels are vectorised
        if: contains(matrix.variant, 'x86_64')
        run: python3 -m tools.vectorisation "build/$VARIANT"/*.so
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.variant }}
          path: build/${{ matrix.variant }}
          if-no-files-found: error
      # The builder orders the kernel sections by a hash map, so a difference is only reported.
      - name: Rebuild and compare
        run: |
          nix build --no-link --rebuild ".#redistributable.$VARIANT" ||
            echo "::warning::A second build of $VARIANT failed or gave other bytes."

  test-and-publish:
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
      - name: Test
        run: |
          python -m tools.complete --source "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          make test-built
      - name: Publish
        if: github.ref_type == 'tag'
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          HUB_REPO: ${{ vars.HUB_REPO }}
        run: make publish REPO="${HUB_REPO:?set the repository variable HUB_REPO}"
