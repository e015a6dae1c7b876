"""Lists the CPU kernels of an unstripped x86_64 library that the compiler left scalar."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path
from typing import NamedTuple

from .toolchain import output_of

_KINDS = ("dense_tile", "rows_tile", "sum_tile")
# For each source file, the registers that a vector loop uses. Scalar code, too, may pair up two
# operations in an xmm register, so only the wider ones count where there are any.
_REGISTERS = {"baseline.cpp": "xmm", "avx2.cpp": "ymm", "avx512.cpp": "[yz]mm"}


class Kernel(NamedTuple):
    file: str
    kind: str
    name: str


def _kernels_by_address(library: Path, binutils: str) -> dict[int, Kernel]:
    """In the symbol table, the functions that are local to a file follow that file's name."""
    table = output_of(f"{binutils}readelf", "--syms", "--wide", "--demangle", library)
    kernels, file = {}, ""
    for address, type_, name in re.findall(r"\d+: (\w+) +\w+ (FILE|FUNC)(?: +\w+){3} ?(.*)", table):
        if type_ == "FILE":
            file = Path(name).name
            continue
        plain = re.sub(r"(\w+|\(anonymous namespace\))::", "", name)
        found = re.match(rf"\w+ (({'|'.join(_KINDS)})<.*>)\(", plain)
        if found and file in _REGISTERS and "[clone .cold]" not in name:
            kernels[int(address, 16)] = Kernel(file, found[2], found[1])
    return kernels


def _code_by_address(library: Path, binutils: str) -> dict[int, str]:
    listing = output_of(f"{binutils}objdump", "--disassemble", "--no-show-raw-insn", library)
    functions = (re.match(r"(\w+) <.*>:\n((?s:.*))", block) for block in listing.split("\n\n"))
    return {int(function[1], 16): function[2] for function in functions if function}


def _scalar_operations(kernel: Kernel, code: str) -> list[str]:
    """Every kernel multiplies. One that takes roots does so for each element, unless its rows have
    one second moment each. Then it only divides for each."""
    has_row_squares = re.match(r"rows_tile<Kernel<\w+, 1,", kernel.name)
    needed, registers = ["mul"], _REGISTERS[kernel.file]
    if re.search(r"sqrts[sd] ", code):
        needed.append("div" if has_row_squares else "sqrt")
    return [name for name in needed if not re.search(rf"{name}p[sd] .*%{registers}", code)]


def scalar_kernels(library: Path, binutils: str = "") -> list[str]:
    """`binutils` is what precedes the names of those programs."""
    kernels, code = _kernels_by_address(library, binutils), _code_by_address(library, binutils)
    seen = {(kernel.file, kernel.kind) for kernel in kernels.values()}
    problems = [
        f"{file}: found no function {kind}; is it inlined, or the library stripped?"
        for file in _REGISTERS
        for kind in _KINDS
        if (file, kind) not in seen
    ]
    for address, kernel in kernels.items():
        if operations := _scalar_operations(kernel, code[address]):
            problems.append(f"{kernel.file}: no vector {' or '.join(operations)} in {kernel.name}")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    if problems := scalar_kernels(parser.parse_args().library):
        sys.exit("\n".join(problems))
    print("Every CPU kernel is vectorised.")


if __name__ == "__main__":
    main()
