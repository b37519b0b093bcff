"""The rules of docs/architecture.md, file by file. Ruff guards private attributes."""

import ast
import collections
import graphlib
import re
import sys

import pytest
from checks import SOURCES, TESTS, module_name

TREES = {module_name(path): ast.parse(path.read_text()) for path in SOURCES}


def imports(module):
    """All of them: also those inside functions, and under `TYPE_CHECKING`."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            is_ours = node.module.startswith("keras_qdq")
            yield from (name if name in TREES or not is_ours else node.module for name in names)


GRAPH = {module: TREES.keys() & imports(module) for module in TREES}


def test_no_file_is_in_an_import_circle():
    order = list(graphlib.TopologicalSorter(GRAPH).static_order())  # A circle raises, and is named.
    assert len(order) == len(SOURCES)


@pytest.mark.parametrize("module", sorted(TREES.keys() - {"keras_qdq"}))
def test_a_file_imports_only_from_further_down_the_table_in_the_docs(module):
    page = (TESTS.parent / "docs/architecture.md").read_text().split("\n## ")[0]
    first_cells = "".join(re.findall(r"^\|(.*?)\|", page, re.MULTILINE))
    parts = re.findall(r"`(\w+)(?:/|\.py)`", first_cells)

    def depth(name):
        return parts.index(name.split(".")[1])

    assert [name for name in GRAPH[module] if depth(name) < depth(module)] == []


def test_private_modules_are_imported_in_internals_only():
    private = re.compile(r"keras\.src|tensorflow\.python|tf2onnx\.")
    users = {module for module in TREES if any(map(private.match, imports(module)))}
    assert users and all(module.startswith("keras_qdq._internals.") for module in users)


def test_no_two_classes_have_one_name():
    nodes = (node for tree in TREES.values() for node in tree.body)
    names = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_graph_needs_only_numpy():
    reached = [module for module in TREES if module.startswith("keras_qdq._graph")]
    for module in reached:
        reached += GRAPH[module] - set(reached)
    packages = {name.split(".")[0] for module in reached for name in imports(module)}
    assert packages - sys.stdlib_module_names == {"keras_qdq", "numpy"}


def test_only_the_targets_know_each_other_by_name():
    """Messages and docstrings may name them, in whole sentences."""
    outside = [module for module in TREES if not re.search(r"\._targets|\.vela$", module)]
    constants = [(m, n) for m in outside for n in ast.walk(TREES[m]) if isinstance(n, ast.Constant)]
    assert [(m, n.value) for m, n in constants if n.value in ("micro", "ethos-u", "tensorrt")] == []
