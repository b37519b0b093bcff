"""The samples of the page on language models, on the smallest pretrained model of their kind."""

from test_docs import ROOT, samples


def test_the_samples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page, namespace = ROOT / "docs/language-models.md", {"__name__": "sample"}
    for sample in samples(page):
        sample = sample.replace("openai-community/gpt2", "distilbert/distilgpt2")
        exec(compile(sample, str(page), "exec"), namespace)
    printed = capsys.readouterr().out
    assert "verified on:     2 samples, in LiteRT" in printed
    assert "first mismatch" not in printed
    assert printed.splitlines()[-1].startswith("The river ")
