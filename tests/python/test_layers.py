"""The includes of the C++ sources point one way."""

import re
from functools import cache
from pathlib import Path

import pytest

SRC = Path(__file__).resolve().parents[2] / "src"
FAMILIES = {"softmax", "topk", "loss", "matmul", "attention", "linear"}
BELOW = {
    "bindings": {"ops", "cpu", "cuda", "core"},
    "ops": {"cpu", "cuda", "core"},
    "cpu": {"core"},
    "cuda": {"core"},
    "core": set(),
}
SHARED = ("cpu/simd", "cuda/common", "cuda/sm90")


def files_in(folder: str) -> list[str]:
    paths = (SRC / folder).rglob("*")
    found = [
        p.relative_to(SRC).as_posix() for p in paths if p.suffix in {".h", ".cc", ".cuh", ".cu"}
    ]
    assert found, f"no sources in {SRC / folder}"
    return found


@cache
def includes_of(file: str) -> list[str]:
    """Leaves out the public headers, which every layer may use."""
    names = re.findall(r'^#include "(.+?)"', (SRC / file).read_text("utf-8"), re.MULTILINE)
    return [name for name in names if not name.startswith("softfuse/")]


def reached_from(file: str) -> set[str]:
    reached: set[str] = set()
    waiting = [file]
    while waiting:
        new = set(includes_of(waiting.pop())) - reached
        reached |= new
        waiting += new
    return reached


@pytest.mark.parametrize("layer", BELOW)
def test_a_layer_includes_only_itself_and_those_below(layer: str) -> None:
    allowed = BELOW[layer] | {layer}
    upward = [
        (file, name)
        for file in files_in(layer)
        for name in includes_of(file)
        if name.split("/")[0] not in allowed
    ]
    assert not upward


@pytest.mark.parametrize("folder", SHARED)
def test_shared_code_reaches_no_header_of_a_family(folder: str) -> None:
    of_families = [
        (file, name)
        for file in files_in(folder)
        for name in reached_from(file)
        if name.split("/")[1] in FAMILIES
    ]
    assert not of_families


def test_a_family_has_the_same_name_in_every_layer() -> None:
    folders = {path.relative_to(SRC).as_posix() for path in SRC.glob("*/*") if path.is_dir()}
    others = {folder for folder in folders if folder.split("/")[1] not in FAMILIES}
    assert others == {*SHARED, "ops/common"}
