"""Random inputs and their right outputs, with which a device can test itself.

None of the user's samples is among them, since firmware and apps are handed to others.
"""

import base64
import dataclasses
import hashlib
import json
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_qdq._export.backend import Draft, Runner
from keras_qdq._export.made_up_inputs import random_inputs
from keras_qdq._export.result import ExportError, ExportReport, Port
from keras_qdq.layers._hook import DEVICE

_RUNS = 3


class Run(NamedTuple):
    """Its arrays have the file's own types."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


def golden_runs(draft: Draft, report: ExportReport, run: Runner) -> list[Run]:
    """`run` takes and returns the file's own types. Of a stream, the runs are steps in a row."""
    generator, runs = np.random.default_rng(0), []
    states = [state.initial for state in report.states]
    for _ in range(_RUNS):
        inputs = random_inputs(draft, generator)[: len(draft.inputs) - len(states)] + states
        runs.append(Run(inputs, outputs := run(inputs)))
        states = outputs[len(outputs) - len(states) :]
    return runs


def predicting(draft: Draft) -> Runner:
    """Returns `predict`, as a function that takes and returns the file's own types."""

    def predict(inputs: list[np.ndarray]) -> list[np.ndarray]:
        reals = draft.program.as_inputs(list(map(Port.decode, draft.inputs, inputs)))
        results = draft.program(DEVICE, list(map(tf.constant, reals)))
        # Adding 0 turns -0.0 into the 0.0 that a runtime dequantizes.
        pairs = zip(draft.outputs, results, strict=True)
        return [np.asarray(port.encode(np.asarray(y)) + 0, port.dtype) for port, y in pairs]

    return predict


def write_json(draft: Draft, report: ExportReport) -> ExportReport:
    """Writes beside `report.path`. The outputs are those of `predict`, whatever CPU this is."""
    if texts := [port.name for port in (*draft.inputs, *draft.outputs) if port.dtype == "object"]:
        raise ExportError(f"Golden values are numbers, and {texts[0]!r} is text. Drop `golden`.")

    runs = [
        {
            "inputs": list(map(_described, draft.inputs, inputs)),
            "outputs": list(map(_described, draft.outputs, outputs)),
        }
        for inputs, outputs in golden_runs(draft, report, predicting(draft))
    ]
    with draft.path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    facts = {"sha256": digest, "target": report.target, "why_not_exact": report.why_not_exact}
    (written := draft.beside("golden")).write_text(json.dumps(facts | {"runs": runs}, indent=1))
    path = written.replace(report.path.with_name(f"{report.path.name}.golden.json"))
    return dataclasses.replace(report, golden_path=path)


def _described(port: Port, values: np.ndarray) -> dict[str, Any]:
    data = base64.b64encode(values.astype(values.dtype.newbyteorder("<")).tobytes()).decode()
    return {"name": port.name, "dtype": port.dtype, "shape": values.shape, "base64": data}
