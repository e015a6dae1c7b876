{
  description = "Fused optimizers for PyTorch";

  inputs.kernel-builder.url = "github:huggingface/kernels";

  outputs =
    { self, kernel-builder }:
    let
      allSystems = kernel-builder.lib.genKernelFlakeOutputs {
        inherit self;
        path = ./.;
        # For `nix run .#ci-test`: tests/conftest.py imports it.
        pythonCheckInputs = packages: [ packages.hypothesis ];
      };
    in
    # The builder would offer the CPU kernels for macOS, where they have never been compiled.
    builtins.mapAttrs (_: bySystem: builtins.removeAttrs bySystem [ "aarch64-darwin" ]) allSystems;
}
