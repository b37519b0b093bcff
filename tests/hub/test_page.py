"""The page and the notebook that need keras-hub."""

import pytest
from test_docs import ROOT, samples
from test_notebooks import WITH_HUB, run_notebook


@pytest.mark.parametrize("path", WITH_HUB, ids=lambda path: path.stem)
def test_the_notebook_runs(path, tmp_path):
    run_notebook(path, tmp_path, reduced=True)


def test_the_samples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page, namespace = ROOT / "docs/language-models.md", {"__name__": "sample"}
    for sample in samples(page):
        exec(compile(sample, str(page), "exec"), namespace)
    printed = capsys.readouterr().out
    assert "verified on:     1 prompt, in LiteRT-LM" in printed
    assert "capital of France is Paris" in printed.split("against float")[1]
    assert "capital of France is Paris" in printed.split("\nassistant\n")[1].split("LiteRT")[0]
    assert "LiteRT-LM:  time" in printed and "onnxruntime-genai: Once upon a time" in printed
    assert "\nThe river " in printed
    assert "verified on:     2 samples, in LiteRT" in printed
    assert "first mismatch" not in printed
