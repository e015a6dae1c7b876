"""What a released library must satisfy."""

from __future__ import annotations

import re
from pathlib import Path

from kernel_abi_check import ObjectFile

from .pinned import MOST_BYTES
from .toolchain import output_of

MANYLINUX, PYTHON_ABI = "manylinux_2_28", "3.9"


def problems_of(
    unstripped: Path, stripped: Path, binutils: str = "", most_bytes: int = MOST_BYTES
) -> list[str]:
    """`binutils` is what precedes the names of those programs."""
    problems, readelf = [], f"{binutils}readelf"
    # kernel-abi-check reads the symbol table, so it passes any stripped file.
    if ".symtab" not in output_of(readelf, "--sections", unstripped):
        problems.append("is stripped, so its symbols cannot be checked")
    symbols = ObjectFile(unstripped)
    problems += [f"breaks {MANYLINUX}: {found!r}" for found in symbols.check_manylinux(MANYLINUX)]
    problems += [f"breaks abi3: {found!r}" for found in symbols.check_python_abi(PYTHON_ABI)]
    imports = re.findall(r" UND (.+)", output_of(readelf, "--dyn-syms", "--wide", "-C", stripped))
    unstable = [name for name in imports if re.search(r"\b(at|c10|torch)::", name)]
    problems += [f"leaves torch's stable ABI: {name}" for name in unstable]
    if re.search(r"\((RPATH|RUNPATH)\)", output_of(readelf, "--dynamic", stripped)):
        problems.append("has an RPATH")
    if stripped.stat().st_size > most_bytes:
        problems.append(f"has {stripped.stat().st_size} bytes, more than {most_bytes}")
    return problems
