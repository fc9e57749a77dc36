"""The includes of the C++ sources, and the imports of the Python ones, point one way."""

import ast
import graphlib
import re
from functools import cache
from pathlib import Path

import pytest

SRC = Path(__file__).resolve().parents[2] / "src"
FAMILIES = {"softmax", "topk", "sample", "loss", "matmul", "attention", "linear"}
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


PACKAGE = SRC.parent / "python" / "softfuse"
# Each imports only those before it, and itself.
MODULES = [
    *("_errors", "_native", "_installation", "_arguments", "_shapes", "_types", "_operator"),
    *("_scores", "_steps", "_decomposition"),
    *("_frameworks", "_accept", "_calls", "_ops", "_threads", "_signed_sums", "_devices"),
    *("special", "nn", "distributed", "transformers", "bench", "cli", "__main__"),
]


def imports_of(path: Path) -> set[str]:
    """The package's own modules, with those that are imported inside functions."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    return {name.removeprefix("softfuse.") for name in names if name.startswith("softfuse.")}


def test_python_imports_point_one_way() -> None:
    upward = [
        (str(path.relative_to(PACKAGE)), name)
        for part in PACKAGE.iterdir()
        if part.stem not in ("__init__", "__pycache__")
        for path in (part.rglob("*.py") if part.is_dir() else [part])
        if path.suffix == ".py"
        for name in imports_of(path)
        if name.split(".")[0] in MODULES[MODULES.index(part.stem) + 1 :]
    ]
    assert not upward


def test_no_python_modules_import_each_other() -> None:
    paths = {
        ".".join(p.relative_to(PACKAGE).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")
    }
    graph = {
        module: {each for name in imports_of(path) for each in (name, name.rpartition(".")[0])}
        for module, path in paths.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(paths)
