"""The docs against the code."""

import doctest
import importlib
import inspect
import json
import operator
import re
import subprocess
import sys

import checks
import keras
import numpy as np
import pytest
import tensorflow as tf
from checks import SOURCES, module_name

import keras_qdq as qdq
from keras_qdq._catalog.in_float import IN_FLOAT
from keras_qdq._catalog.registry import EXPANSIONS, FUNCTIONS, LAYERS, OPERATIONS

ROOT = checks.TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OUTSIDE_THE_SITE = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("examples/*.ipynb")),
]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


# tests/hub and tests/arm run the samples of these pages, which need their tools.
ELSEWHERE = ("language-models.md", "microcontrollers.md")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if samples(page) and page.name not in ELSEWHERE],
    ids=lambda page: page.name,
)
def test_the_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "sample"}
    for sample in samples(page):
        exec(compile(sample, str(page), "exec"), namespace)
    assert "qdq" in namespace


@pytest.mark.parametrize("path", [p for p in SOURCES if ">>>" in p.read_text()], ids=module_name)
def test_the_docstring_examples_run(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"keras": keras, "np": np, "tf": tf, "qdq": qdq}
    assert doctest.testmod(importlib.import_module(module_name(path)), extraglobs=names).failed == 0


@pytest.mark.parametrize("page", OUTSIDE_THE_SITE, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    text = page.read_text()
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "".join("".join(c["source"]) for c in cells if c["cell_type"] == "markdown")
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]


def test_the_tables_of_supported_layers_are_those_of_the_code():
    def listed(title):
        section = (
            (ROOT / "docs/models.md").read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]
        )
        rows = "".join(line for line in section.splitlines() if line.startswith("|"))
        return set(re.findall(r"`(\w+)`", rows))

    def plain(names):
        return {name.lower().replace("_", "") for name in names}

    opened = {kind.__name__ for kind in EXPANSIONS if isinstance(kind, type)}
    opened -= {"GroupedQueryAttention", "ConvLSTMCell"}  # Keras does not export these names.
    assert listed("Layers") == {*LAYERS, *opened, "AdditiveAttention", "Pipeline", "Sequential"}
    page = (ROOT / "docs/models.md").read_text()
    assert listed("Layers in float") == set(IN_FLOAT)
    assert all(re.search(rf"(?i)`{name}`.* \| {why} \|", page) for name, why in IN_FLOAT.items())
    assert listed("Functions") == set(FUNCTIONS)
    operations = plain([*OPERATIONS, *(kind for kind in EXPANSIONS if isinstance(kind, str))])
    documented = {name.replace("normalization", "norm") for name in plain(listed("Operations"))}
    assert documented == operations - plain(FUNCTIONS)


def public_names():
    modules = [name for name in qdq.__all__ if inspect.ismodule(getattr(qdq, name))]
    inner = {f"{module}.{name}" for module in modules for name in getattr(qdq, module).__all__}
    return sorted(set(qdq.__all__) - set(modules) | inner)


def test_the_site_builds_with_no_broken_link_and_has_every_public_name(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-d", tmp_path], cwd=ROOT, check=True)
    page = (tmp_path / "reference/index.html").read_text()
    assert [name for name in public_names() if f'id="keras_qdq.{name}"' not in page] == []


@pytest.mark.parametrize("name", public_names())
def test_a_public_docstring_has_each_argument_and_an_example(name):
    thing = operator.attrgetter(name)(qdq)
    text = inspect.getdoc(thing)
    assert ">>> " in text
    if thing not in (qdq.ExportError, qdq.ExportReport):  # Users do not make these.
        described = re.findall(r"^    (\w+(?:, \w+)*):", text, re.MULTILINE)
        arguments = inspect.signature(
            thing.__init__ if inspect.isclass(thing) else thing
        ).parameters
        assert set(arguments) - {"self", "kwargs"} <= set(", ".join(described).split(", "))
