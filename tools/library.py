"""Compiles and links the native library, incrementally, with ninja."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from .config import Config, Source
from .toolchain import Target, arch_number, output_of

# Stands in for the header that the Nix builder generates. _ops.py loads the library by its path,
# so it needs no Python entry point, and the build no Python headers.
_REGISTRATION_H = """#pragma once
#define STABLE_TORCH_LIBRARY_EXPAND(name, library) STABLE_TORCH_LIBRARY(name, library)
#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(name, key, library) \\
  STABLE_TORCH_LIBRARY_IMPL(name, key, library)
#define REGISTER_EXTENSION(name)
"""

_COMMON_FLAGS = ("-std=c++20", "-O3", "-DNDEBUG", "-Icsrc")


def library_id(config: Config, target: Target) -> str:
    """Names the module and the op namespace. It changes with all that goes into a variant."""
    digest = hashlib.sha256()
    sources = [config.root / source.path for source in config.sources(target.backend)]
    for path in [config.root / "build.toml", *sources, *config.python_files()]:
        digest.update(path.read_bytes())
    tools = [output_of(target.cxx, "-dumpfullversion", "-dumpversion")]
    tools += [target.nvcc.version] if target.nvcc else []
    flags = (*_COMMON_FLAGS, *target.flags, *target.cuda_flags, *target.link_flags)
    digest.update(repr((tools, target.platform, target.capabilities, flags)).encode())
    kind = target.backend if target.portable else f"{target.backend}_local"
    return f"_{config.module}_{kind}_{digest.hexdigest()[:10]}"


def _compile_command(config: Config, target: Target, source: Source, work: Path) -> list[str]:
    major, minor = config.stable_abi(target.backend)
    common = [*_COMMON_FLAGS, *source.flags]
    if source.path.endswith(".cu"):
        assert target.nvcc
        codes = []
        for capability in source.own_capabilities or target.capabilities:
            number = arch_number(capability)
            ptx = f",compute_{number}" if capability.endswith("+PTX") else ""
            codes.append(f"-gencode=arch=compute_{number},code=[sm_{number}{ptx}]")
        host = ["-ccbin", target.cxx, *(f"-Xcompiler={f}" for f in ("-fPIC", *target.flags))]
        return [
            str(target.nvcc.path),
            *common,
            *host,
            "--expt-relaxed-constexpr",
            "--threads=0",
            *target.cuda_flags,
            *codes,
        ]
    return [
        target.cxx,
        *common,
        *("-fPIC", "-fno-gnu-unique", "-Wall", "-Wextra"),
        # gcc would note for every rule that release 10.1 changed how such a struct is passed.
        *(["-Wno-psabi"] if target.machine == "aarch64" else []),
        *(f"-I{work}", "-isystem", str(target.torch_include)),
        f"-ffile-prefix-map={target.torch_include}=torch",
        f"-DTORCH_TARGET_VERSION={major << 56 | minor << 48:#x}",
        *(["-DCUDA_KERNEL", "-DUSE_CUDA=1"] if target.nvcc else ["-DCPU_KERNEL"]),
        *target.flags,
    ]


def _runtime_libraries(target: Target) -> list[str]:
    if not target.nvcc:
        return []
    # A release uses the cudart that torch has loaded, as the Nix builder's does. This machine's
    # nvcc may be of another version than torch's cudart, so a local build brings its own.
    cudart = target.nvcc.library("libcudart.so" if target.portable else "libcudart_static.a")
    return [str(cudart), "-lrt", "-lpthread"]


def _write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def build_library(config: Config, target: Target, name: str, work: Path) -> Path:
    """Returns the library, unstripped."""
    work.mkdir(parents=True, exist_ok=True)
    _write_if_changed(work / "registration.h", _REGISTRATION_H)
    work = Path(os.path.relpath(work, config.root))
    lines = [
        f"builddir = {work}",
        "rule compile\n  command = $cmd -MD -MF $out.d -c $in -o $out",
        "  depfile = $out.d\n  description = $in",
        "rule link\n  command = $cmd -o $out\n  description = $out",
    ]

    def add(output: Path, rule: str, inputs: list[str], command: list[str]) -> None:
        lines.append(f"build {output}: {rule} {' '.join(inputs)}")
        lines.append(f"  cmd = {shlex.join(command).replace('$', '$$')}")

    objects = []
    for source in config.sources(target.backend):
        if source.path.endswith((".cpp", ".cu")):
            command = _compile_command(config, target, source, work)
            # Only the binding sees the name, so a new id recompiles nothing else.
            if source.path.startswith("torch-ext/"):
                command.append(f"-DTORCH_EXTENSION_NAME={name}")
            objects.append(str(work / f"{source.path}.o"))
            add(Path(objects[-1]), "compile", [source.path], command)

    # Empty libraries with torch's names make ours depend on whichever torch is loaded, so a CUDA
    # variant links against a CPU-only torch.
    stubs = [work / f"libtorch_{backend}.so" for backend in sorted({"cpu", target.backend})]
    for stub in stubs:
        empty = ["-nostdlib", "-x", "c++", os.devnull]
        add(stub, "link", [], [target.cxx, "-shared", f"-Wl,-soname,{stub.name}", *empty])
    runtime = [*_runtime_libraries(target), "-ldl"]
    library = work / "library.so"
    inputs = [*objects, *map(str, stubs)]
    link = [target.cxx, "-shared", *objects, *runtime, "-Wl,--exclude-libs,ALL", *target.link_flags]
    add(
        library,
        "link",
        inputs,
        [*link, "-Wl,--push-state,--no-as-needed", *map(str, stubs), "-Wl,--pop-state"],
    )

    _write_if_changed(config.root / work / "build.ninja", "\n".join(lines) + "\n")
    ninja = shutil.which(
        "ninja", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    )
    if not ninja:
        sys.exit("found no ninja; run: pip install ninja")
    if subprocess.run([ninja, "-f", work / "build.ninja"], cwd=config.root).returncode:
        sys.exit("the native build failed")
    return config.root / library
