"""Runs clang-tidy on every C++ and CUDA file, given a build directory with compile commands."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def arguments_for(source: str, build: str, compiled: dict[Path, str]) -> list[str] | None:
    if source.endswith(".cc") and (command := compiled.get(Path(source).resolve())):
        # clang cannot read GCC's precompiled header, which would also hide a missing include.
        flags = shlex.split(re.sub(r" -include \S+cmake_pch\.hxx| -o .*", "", command))[1:]
        # clang-tidy ships no omp.h, so it borrows the compiler's.
        headers = subprocess.check_output(["c++", "-print-file-name=include"], text=True).strip()
        # Every instruction set has the same source, so one pass over it is enough.
        return ["--", *flags, f"-idirafter{headers}", "-DHWY_COMPILE_ONLY_STATIC="]
    # nvcc's flags mean nothing to clang, and the examples are a project of their own.
    nvcc = shutil.which("nvcc")
    if nvcc is None:
        return None
    toolkit = Path(nvcc).resolve().parents[1]
    flags = ["--", "-std=c++20", "-Iinclude", "-Isrc", "-DSOFTFUSE_WITH_HOPPER=1"]
    flags += [f"-isystem{toolkit / folder}" for folder in ("include", "include/cccl")]
    cache = Path(build, "CMakeCache.txt").read_text()
    flags += [f"-isystem{path}" for path in re.findall(r"CUTLASS_INCLUDE_DIR:PATH=(.*)", cache)]
    if source.endswith(".cu"):
        flags += ["-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", "-nocudalib"]
        flags += [f"--cuda-path={toolkit}", "-Wno-unknown-attributes"]
    return flags


def main(build: str) -> int:
    commands = json.loads(Path(build, "compile_commands.json").read_text())
    compiled = {Path(each["file"]).resolve(): each["command"] for each in commands}
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "*.cc", "*.cu"]

    def passes(source: str) -> bool:
        if (arguments := arguments_for(source, build, compiled)) is None:
            print(f"{source}: skipped without nvcc")
            return True
        command = ["clang-tidy", "--quiet", source, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout, result.stderr, flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return int(
            not all(list(pool.map(passes, subprocess.check_output(listing, text=True).split())))
        )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
