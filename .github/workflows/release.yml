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

  # The Nix builder makes neither a wheel nor a variant for CUDA 12.8.
  dist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Make room
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v2
      - name: Check that the tag is the wheels' version
        if: github.ref_type == 'tag'
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - name: Build
        run: make dist
      - name: Test
        run: |
          FUSED_OPTIM_WHEEL=$(echo dist/*_x86_64.whl) \
            make test-built ARGS="-m packaging tests/packaging/test_prebuilt_wheel.py"
          make test-built
          sudo apt-get update -qq
          sudo apt-get install -qq qemu-user
          make test-aarch64
      - uses: actions/upload-artifact@v4
        with:
          name: torch-stable-abi210-cu128-x86_64-linux
          path: build/torch-stable-abi210-cu128-x86_64-linux
          if-no-files-found: error
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist/*.whl
          if-no-files-found: error

  test-and-publish:
    needs: [build, dist]
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          pattern: torch*
          path: build
      - name: Test
        run: |
          make complete ARGS="--source $GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          make test-built
      - name: Publish
        if: github.ref_type == 'tag'
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          HUB_REPO: ${{ vars.HUB_REPO }}
        run: make publish REPO="${HUB_REPO:?set the repository variable HUB_REPO}"

  attach-wheels:
    needs: test-and-publish
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: wheels
      - uses: softprops/action-gh-release@v3
        with:
          files: "*.whl"
          fail_on_unmatched_files: true
