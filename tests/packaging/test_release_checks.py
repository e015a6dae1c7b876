"""Each check of a release library finds its problem in a small library that has it."""

import platform
import shutil
import subprocess

import pytest

from tools.vectorisation import scalar_kernels

pytestmark = pytest.mark.packaging
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 instructions")

KINDS = ["dense_span", "measure_span", "row_span", "rows_tile", "sum_tile"]
TILES = """
#define KERNEL template <class T> __attribute__((always_inline)) inline void
KERNEL dense_span(T* x, long n) { LOOP x[i] = __builtin_sqrtf(x[i] * x[i] + 1); }
KERNEL measure_span(T* x, long n) { LOOP x[i] *= 2.5f; }
KERNEL row_span(T* x, long n) { LOOP x[i] *= 5; }
KERNEL rows_tile(T* x, long n) { LOOP x[i] *= x[i]; ROOTS }
KERNEL sum_tile(T* x, long n) { LOOP x[i] *= 3; }
struct SET {
  template <auto Body> static void run(float* x, long n) { Body(x, n); }
};
void (*TABLE[])(float*, long) = {
    SET::run<dense_span<float>>, SET::run<measure_span<float>>, SET::run<row_span<float>>,
    SET::run<rows_tile<float>>, SET::run<sum_tile<float>>};
"""
TILE_FLAGS = ["-std=c++20", "-O3", "-fPIC", "-ffp-contract=off", "-fno-math-errno"]
TILE_FLAGS += ["-fvisibility=hidden", "-DROOTS=", "-DLOOP=for (long i = 0; i < n; ++i)"]
INSTRUCTION_SETS = {"Baseline": "-msse2", "Avx2": "-mavx2", "Avx512": "-mavx512f"}
# Each root depends on the one before, so no compiler vectorises this loop.
SCALAR_ROOTS = "-DROOTS=LOOP x[i + 1] = __builtin_sqrtf(x[i]);"


@pytest.mark.parametrize(
    ("code", "flags", "problem"),
    [
        ("", [], None),
        ("", ["-s"], "is stripped"),
        ("", ["-Wl,-rpath,/opt"], "has an RPATH"),
        ("char filler[26000000] = {1};", [], "more than 25000000"),
        ('extern "C" void PyFrame_New(); void call() { PyFrame_New(); }', [], "breaks abi3"),
        ('extern "C" int gettid(); int call() { return gettid(); }', [], "breaks manylinux_2_28"),
        ("namespace c10 { void f(); } void call() { c10::f(); }", [], "torch's stable ABI"),
    ],
)
def test_each_problem_is_found(tmp_path, code, flags, problem):
    from tools.checks import problems_of  # the version matrix lacks what this imports

    library = tmp_path / "library.so"
    compiler = ["c++", "-shared", "-fPIC", *flags, "-x", "c++", "-", "-o", library]
    subprocess.run(compiler, input=code.encode(), check=True)
    assert [problem in found for found in problems_of(library, library)] == [True] * bool(problem)


def tile_library(folder, avx2_flags=(), link_flags=()):
    for name, instructions in INSTRUCTION_SETS.items():
        (folder / f"{name}.cpp").write_text(TILES)
        flags = [*TILE_FLAGS, instructions, f"-DSET={name}", f"-DTABLE=in{name}"]
        flags += avx2_flags if name == "Avx2" else ()
        subprocess.run(["c++", "-w", *flags, "-c", f"{name}.cpp"], cwd=folder, check=True)
    library = folder / "library.so"
    subprocess.run(["c++", "-shared", *link_flags, *folder.glob("*.o"), "-o", library], check=True)
    return library


@needs_x86
@pytest.mark.parametrize(
    ("avx2_flags", "scalar"),
    [
        ([], []),
        (["-fno-tree-vectorize"], KINDS),
        (["-mprefer-vector-width=128"], KINDS),
        ([SCALAR_ROOTS], ["rows_tile"]),
    ],
)
def test_scalar_kernels_are_named(tmp_path, avx2_flags, scalar):
    found = [line.split() for line in scalar_kernels(tile_library(tmp_path, avx2_flags))]
    expected = [("Avx2:", f"{name}<float>") for name in scalar]
    assert sorted((words[0], words[-1]) for words in found) == expected


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="no compiler for aarch64")
@pytest.mark.parametrize(
    ("flags", "scalar"),
    [
        ([], []),
        (["-fno-tree-vectorize"], KINDS),
        ([SCALAR_ROOTS], ["rows_tile"]),
    ],
)
def test_scalar_kernels_are_named_on_aarch64(tmp_path, flags, scalar):
    (tmp_path / "baseline.cpp").write_text(TILES)
    compiler = ["aarch64-linux-gnu-g++", "-shared", "-w", *TILE_FLAGS, *flags, "baseline.cpp"]
    compiler += ["-DSET=Baseline"]
    subprocess.run(compiler, cwd=tmp_path, check=True)
    found = scalar_kernels(tmp_path / "a.out", "aarch64-linux-gnu-", "aarch64")
    assert sorted(line.split()[-1] for line in found) == [f"{name}<float>" for name in scalar]


@needs_x86
def test_a_library_with_no_visible_kernels_does_not_pass(tmp_path):
    problems = scalar_kernels(tile_library(tmp_path, link_flags=["-s"]))
    assert ["found no function" in problem for problem in problems] == [True] * 15
