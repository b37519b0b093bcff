"""Compiles a file for an Ethos-U with Arm's Vela."""

import csv
import importlib.util
import re
import subprocess
import sys
import warnings
from pathlib import Path

from keras_qdq._export.backend import Draft
from keras_qdq._export.litert.flatbuffer import File
from keras_qdq._export.result import ExportError, NpuReport

INSTALL_VELA = "Run: pip install ethos-u-vela (or install keras-qdq with the extra `ethos-u`)"
NPU_OP = "ethos-u"


def compiled_path(path: Path) -> Path:
    return path.with_name(f"{path.stem}_vela.tflite")


def compile_file(draft: Draft, accelerator: str) -> NpuReport | None:
    """Compiles the draft to `compiled_path`. If Vela is missing, it warns and returns None."""
    if importlib.util.find_spec("ethosu") is None:
        warnings.warn(
            f"Vela is not installed, so it is unknown which ops run on the NPU. {INSTALL_VELA}",
            stacklevel=4,
        )
        return None
    path = draft.path
    options = [f"--accelerator-config={accelerator}", f"--output-dir={path.parent}", str(path)]
    command = [sys.executable, "-m", "ethosu.vela", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        said = re.split("(?i)error: ", result.stdout + result.stderr)[-1].split() or ["it crashed"]
        raise ExportError(
            f"Vela can't compile the model for {accelerator!r}: {' '.join(said)[-400:]}. Change "
            "the part of the model that Vela names, or use the target 'micro'."
        )
    (summary,) = csv.DictReader(next(path.parent.glob("*_summary_*.csv")).read_text().splitlines())
    file = File.read(compiled_path(path))
    on_cpu = [op for op in file.graph.operators or () if file.kind(op) != NPU_OP]

    # An NPU op's inputs are its command stream, and then the weights, the arena and the cache.
    memories = [op.inputs[1:4] for op in file.graph.operators or () if op not in on_cpu]
    return NpuReport(
        accelerator,
        [f"{draft.layer_in(file.name(op.outputs[0]))}: {file.kind(op)}" for op in on_cpu],
        round(1024 * float(summary["sram_memory_used"])),
        sum(map(file.size_bytes, {weights for weights, _, _ in memories})),
        round(float(summary["cycles_total"])),
        max((file.size_bytes(cache) for _, arena, cache in memories if cache != arena), default=0),
    )
