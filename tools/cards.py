"""Checks the portable kernels for other cards: each kernel's shared memory, and the conversion instructions.

Given .cu files, it compiles them for each card, unoptimised. Given a library, it assembles the PTX that is in it,
as a driver would, or with --machine-code reads the code that it has for each card. Those two need cuobjdump.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
KIB = 1024
#: The most shared memory that a block may have.
LIMITS = {80: 163 * KIB, 89: 99 * KIB, 90: 227 * KIB, 100: 227 * KIB, 120: 99 * KIB}
#: What the wheel is compiled for. Code for a family, such as 100f, runs on sm_103 too.
TARGETS = {80: "80", 89: "89", 90: "90a", 100: "100f", 120: "120f"}
#: Each element that machine code must convert in hardware, from which card on.
CONVERSIONS = {"E4M3": 89, "E5M2": 89, "E2M1": 100}


def most_dynamic(limit: int) -> dict[str, int]:
    """The most that a launch asks for, by a part of the kernel's name. PTX does not say, so this follows src/."""
    return {
        "resident": limit - 2560,
        "backward_kernel engram": (limit + KIB) * 7 // 8 - 2048,
        "project_kernel": 24 * 1028 * 4,
        "whole_rows_kernel": 96 * KIB,
        "glu_backward_kernel": 96 * KIB,
        "few_rows_gemm": 91 * KIB,
        "transpose_kernel": 68 * KIB,
        "portable_gemm": 80 * KIB,
        "sum_dropped": 64 * KIB,
        "tile_kernel": 64 * KIB,
        "gate_kernel": 48 * KIB,
    }


class Kernel(NamedTuple):
    name: str
    shared: int
    spills: bool


def run(*command: object, cwd: str | None = None) -> str:
    done = subprocess.run([str(word) for word in command], cwd=cwd, text=True, capture_output=True)
    if done.returncode:
        sys.exit(f"{' '.join(done.args)} failed:\n{done.stderr}")
    return done.stdout + done.stderr


def launch_bytes(kernel: str, card: int) -> int | None:
    sizes = most_dynamic(LIMITS[card]).items()
    return next((size for words, size in sizes if all(word in kernel for word in words.split())), None)


def dynamic_bytes(ptx: str, kernel: str, card: int) -> int:
    body = ptx[ptx.rindex(f".entry {kernel}") :].partition("\n}\n")[0]
    if not any(array in body for array in re.findall(r"^\.extern \.shared .* (\w+)\[\]", ptx, re.MULTILINE)):
        return 0
    return launch_bytes(kernel, card) or sys.exit(f"{kernel} takes dynamic shared memory: add it to most_dynamic")


def compile_for(card: int, source: Path) -> list[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        ptx, quick, target = source, [], f"-arch=sm_{card}"
        if source.suffix == ".cu":
            ptx, quick, target = Path(folder, "kernels.ptx"), ["--Ofast-compile=max"], f"-arch=sm_{TARGETS[card]}"
            flags = ["-std=c++20", "-DNDEBUG", f"-I{ROOT}/include", f"-I{ROOT}/src", "-Werror=all-warnings"]
            flags += [
                f"-isystem={Path(find_spec('cutlass_library').origin).parent}/source/include",
                "--expt-relaxed-constexpr",
            ]
            run("nvcc", *flags, *quick, "--ptx", target, source, "-o", ptx)
        log = run("ptxas", "--verbose", *quick, target, ptx, "-o", Path(folder, "kernels.cubin"))
        text = ptx.read_text()
    if warnings := re.findall(r"ptxas warning.*", log):
        if source.suffix == ".cu":
            sys.exit(f"sm_{card}: {warnings[0]}")
        print(*(f"sm_{card}: {warning}" for warning in warnings), sep="\n")  # The PTX is meant for sm_80.
    kernels = []
    for report in log.split("Compiling entry function '")[1:]:
        name, static = report.partition("'")[0], re.search(r"(\d+) bytes smem", report)
        shared = (int(static[1]) if static else 0) + dynamic_bytes(text, name, card)
        kernels.append(Kernel(name, shared, " 0 bytes spill stores" not in report))
    return kernels


def compiled(card: int, sources: list[Path]) -> list[Kernel]:
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return [kernel for found in pool.map(lambda path: compile_for(card, path), sources) for kernel in found]


def machine_code(card: int, library: Path) -> list[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        run("cuobjdump", "--extract-elf", "all", library.resolve(), cwd=folder)
        cubins = [path for path in Path(folder).iterdir() if re.search(rf"\.sm_{card}[af]?\.", path.name)]
        usage = "".join(run("cuobjdump", "--dump-resource-usage", cubin) for cubin in cubins)
        casts = [cubin for cubin in cubins if b"5quant" in cubin.read_bytes()]
        instructions = set(re.findall(r"F2FP\S*", "".join(run("cuobjdump", "-sass", cubin) for cubin in casts)))
    for element, first in CONVERSIONS.items():
        for wanted in (f"F2FP.SATFINITE.{element}", f"F2FP.F16.{element}") if card >= first else ():
            if not any(found.startswith(wanted) for found in instructions):
                sys.exit(f"the machine code for sm_{card} has no {wanted}")
            print(f"sm_{card}: has {wanted}")
    # From sm_90 on, the figure of a kernel that uses any counts the KiB that the driver keeps.
    return [
        Kernel(name, max(int(shared) - KIB * (card >= 90), 0) + (launch_bytes(name, card) or 0), int(stack) > 0)
        for name, stack, shared in re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:(\d+)", usage)
    ]


def check(card: int, kernels: list[Kernel]) -> bool:
    if not kernels:
        sys.exit(f"there are no kernels for sm_{card}")
    most, spilling = max(kernel.shared for kernel in kernels), sum(kernel.spills for kernel in kernels)
    print(f"sm_{card}: {len(kernels)} kernels, {spilling} spill; at most {most} of {LIMITS[card]} shared bytes")
    for kernel in kernels:
        if kernel.shared > LIMITS[card]:
            print(f"  {kernel.name} needs {kernel.shared}")
    return most <= LIMITS[card]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="libwarpsmith.so, or .cu files")
    parser.add_argument("--cards", nargs="+", type=int, choices=LIMITS, default=list(LIMITS))
    parser.add_argument("--machine-code", action="store_true", help="check the library's own, not its PTX")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sources = arguments.files
        if sources[0].suffix == ".so" and not arguments.machine_code:
            run("cuobjdump", "--extract-ptx", "all", sources[0].resolve(), cwd=folder)
            sources = sorted(Path(folder).glob("*.ptx"))
        fits = [
            check(card, machine_code(card, sources[0]) if arguments.machine_code else compiled(card, sources))
            for card in arguments.cards
        ]
    sys.exit(0 if all(fits) else 1)


if __name__ == "__main__":
    main()
