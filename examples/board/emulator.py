"""Runs a model in plain C on an emulated Cortex-M, with the script `run` beside this file."""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import keras_qdq as qdq

FOLDER = Path(__file__).parent
MAIN = """
#include "board.h"
#include "{header}"

static _Alignas(16) uint8_t arena[{MACRO}_ARENA_BYTES];
{arrays}

int main(void) {{
  for (uint32_t step = 0; {reads}; ++step) {{
#if {MACRO}_STATE_COUNT
    if (step % {steps} == 0) {name}_reset(arena);
#endif
    board_count_instructions();
    {name}_run(arena, {arguments});
    const uint32_t figures[] = {{board_count_instructions(), board_stack_bytes()}};
    board_write(figures, sizeof figures);
    {writes}
  }}
  return 0;
}}
"""


class Result(NamedTuple):
    """The board's outputs, the instructions for one sample, and the firmware's memory."""

    outputs: list[np.ndarray]
    """In real values, as `predict` returns them."""
    instructions: int
    """Of one run, on average. QEMU does not count cycles."""
    flash_bytes: int
    ram_bytes: int
    """The arena, the inputs, the outputs and the board's own few variables."""
    stack_bytes: int


def run(
    report: qdq.ExportReport,
    inputs: Sequence[np.ndarray],
    core: str = "m4",
    *,
    steps: int = 1,
    command: Sequence[str | Path] = (),
) -> Result:
    """Runs each sample of `inputs`, which hold real values. A stream restarts after `steps` runs.

    `command` replaces `run` and its core. It gets the C files as its last arguments.
    """
    if report.target != "c":
        raise ValueError(
            f"This runs plain C. Call `set_target(q, 'c')`. Received: {report.target!r}"
        )
    runs = len(inputs[0]) // (report.inputs[0].shape[0] or 1)
    encoded = [np.asarray(p.encode(x), p.dtype) for p, x in zip(report.inputs, inputs, strict=True)]
    rows = np.hstack([np.ascontiguousarray(x).reshape(runs, -1).view(np.uint8) for x in encoded])
    source = report.path.resolve()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input").write_bytes(rows.tobytes())
        Path(folder, "firmware.c").write_text(_main(report, steps))
        command = [*(command or [FOLDER / "run", core]), "-I", source.parent, "firmware.c", source]
        process = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if process.returncode:
            raise RuntimeError(process.stdout + process.stderr)
        types = [("figures", "u4", 2)]
        types += [(f"y{n}", port.dtype, port.shape) for n, port in enumerate(report.outputs)]
        results = np.fromfile(Path(folder, "output"), types)
    outputs = [results[f"y{n}"] for n in range(len(report.outputs))]
    outputs = [
        p.decode(y.reshape(-1, *y.shape[2:])) for p, y in zip(report.outputs, outputs, strict=True)
    ]
    flash, ram = map(int, re.findall(r"(\d+) bytes", process.stdout))
    instructions, stack = results["figures"].T
    return Result(outputs, round(instructions.mean()), flash, ram, int(stack.max()))


def _main(report: qdq.ExportReport, steps: int) -> str:
    header = report.path.with_suffix(".h")
    (name,) = re.findall(r"^void (\w+)_run\(", header.read_text(), re.MULTILINE)
    inputs = [f"input_{n}" for n in range(len(report.inputs))]
    outputs = [f"output_{n}" for n in range(len(report.outputs))]
    macros = {port: f"{name}_{port}".upper() for port in inputs + outputs}
    return MAIN.format(
        header=header.name,
        name=name,
        MACRO=name.upper(),
        steps=steps,
        arrays="\n".join(f"static {own}_TYPE {port}[{own}_SIZE];" for port, own in macros.items()),
        reads=" && ".join(f"board_read({port}, sizeof {port})" for port in inputs),
        arguments=", ".join(macros),
        writes="\n    ".join(f"board_write({port}, sizeof {port});" for port in outputs),
    )
