import re
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

NOTEBOOKS = sorted((Path(__file__).parents[1] / "examples").glob("*.ipynb"))
WITH_HUB = [path for path in NOTEBOOKS if "import keras_hub" in path.read_text()]
ON_A_BOARD = [path for path in NOTEBOOKS if "import emulator" in path.read_text()]
PLAIN = sorted({*NOTEBOOKS} - {*WITH_HUB, *ON_A_BOARD})


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def count_plots(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_stored_with_plots_and_without_noise(path):
    notebook = nbformat.read(path, as_version=4)
    assert count_plots(notebook) >= 2
    for output in outputs(notebook):
        assert output.output_type != "error"
        assert output.get("name") != "stderr"
        assert not re.search(r"(^|\s)/\w+/", output.get("text", ""))


def run_notebook(path, folder, *, reduced):
    """Each notebook asserts its own figures. Those of the two long ones hold at a reduced size."""
    notebook = nbformat.read(path, as_version=4)
    assert any("\nassert " in cell.source for cell in notebook.cells)
    stored_plots = count_plots(notebook)
    (sizes,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    sizes.source = re.sub(r"= \d+", "= 2", sizes.source) if reduced else sizes.source
    nbclient.execute(notebook, cwd=folder, timeout=600)
    assert count_plots(notebook) == stored_plots


@pytest.mark.slow
@pytest.mark.parametrize("path", PLAIN, ids=lambda path: path.stem)
def test_runs_and_reaches_its_figures(path, tmp_path):
    run_notebook(path, tmp_path, reduced=False)
