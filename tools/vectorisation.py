"""Lists the CPU kernels of an unstripped library that the compiler left scalar."""

from __future__ import annotations

import argparse
import platform
import re
import sys
from pathlib import Path
from typing import NamedTuple

from .toolchain import output_of

_KINDS = ("dense_span", "measure_span", "rows_tile", "row_span", "sum_tile")


class Instructions(NamedTuple):
    """Patterns for objdump's listing of one machine's code."""

    scalar_root: str
    vector: dict[str, str]  # for each instruction set, the operation {} in a vector loop


# Scalar code, too, may pair up two operations in an xmm register, so only the wider ones count
# where there are any.
_MACHINES = {
    "x86_64": Instructions(
        r"sqrts[sd] ",
        {
            "Baseline": r"{}p[sd] .*%xmm",
            "Avx2": r"{}p[sd] .*%ymm",
            "Avx512": r"{}p[sd] .*%[yz]mm",
        },
    ),
    "aarch64": Instructions(r"fsqrt\s[sd]\d", {"Baseline": r"f{}\sv\d+\.(4s|2d)"}),
}


class Kernel(NamedTuple):
    instruction_set: str
    kind: str
    name: str


def _kernels_by_address(library: Path, binutils: str) -> dict[int, Kernel]:
    """Each is inlined into its instruction set's `run`, whose name then holds the kernel's."""
    table = output_of(f"{binutils}readelf", "--syms", "--wide", "--demangle", library)
    kernels = {}
    for address, name in re.findall(r"\d+: (\w+) +\w+ FUNC(?: +\w+){3} (.*)", table):
        plain = re.sub(r"(\w+|\(anonymous namespace\))::(?!run<)", "", name)
        found = re.match(rf"void (\w+)::run<&\(void (({'|'.join(_KINDS)})<.*?>)\(", plain)
        if found and "[clone .cold]" not in name:
            kernels[int(address, 16)] = Kernel(found[1], found[3], found[2])
    return kernels


def _code_by_address(library: Path, binutils: str) -> dict[int, str]:
    listing = output_of(f"{binutils}objdump", "--disassemble", "--no-show-raw-insn", library)
    functions = (re.match(r"(\w+) <.*>:\n((?s:.*))", block) for block in listing.split("\n\n"))
    return {int(function[1], 16): function[2] for function in functions if function}


def _scalar_operations(kernel: Kernel, code: str, instructions: Instructions) -> list[str]:
    """Every kernel multiplies. One that takes roots does so for each element, unless its rows have
    one second moment each. Then it only divides for each."""
    has_row_squares = re.match(r"row(s_tile|_span)<Kernel<\w+, \(Kind\)\d, [01]u,", kernel.name)
    needed, vector = ["mul"], instructions.vector[kernel.instruction_set]
    if re.search(instructions.scalar_root, code):
        needed.append("div" if has_row_squares else "sqrt")
    return [name for name in needed if not re.search(vector.format(name), code)]


def scalar_kernels(library: Path, binutils: str = "", machine: str = "x86_64") -> list[str]:
    """`binutils` is what precedes the names of those programs."""
    instructions = _MACHINES[machine]
    kernels = _kernels_by_address(library, binutils)
    code = _code_by_address(library, binutils)
    seen = {(kernel.instruction_set, kernel.kind) for kernel in kernels.values()}
    problems = [
        f"{name}: found no function {kind}; is it inlined, or the library stripped?"
        for name in instructions.vector
        for kind in _KINDS
        if (name, kind) not in seen
    ]
    for address, kernel in kernels.items():
        if operations := _scalar_operations(kernel, code[address], instructions):
            missing = " or ".join(operations)
            problems.append(f"{kernel.instruction_set}: no vector {missing} in {kernel.name}")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="for this machine")
    if problems := scalar_kernels(parser.parse_args().library, machine=platform.machine()):
        sys.exit("\n".join(problems))
    print("Every CPU kernel is vectorised.")


if __name__ == "__main__":
    main()
