"""Golden values: random inputs and their expected outputs, with which a device can test itself.

They never include the user's samples, since firmware and apps are distributed to other people.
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
    """The inputs and outputs of one inference, in the file's dtypes."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


def golden_runs(draft: Draft, report: ExportReport, run: Runner) -> list[Run]:
    """Returns a few runs on random inputs. For a streaming file they are consecutive time steps.

    `run` must take and return arrays in the file's dtypes.
    """
    generator, runs = np.random.default_rng(0), []
    states = [state.initial for state in report.states]
    for _ in range(_RUNS):
        inputs = random_inputs(draft, generator)[: len(draft.inputs) - len(states)] + states
        runs.append(Run(inputs, outputs := run(inputs)))
        states = outputs[len(outputs) - len(states) :]
    return runs


def predicting(draft: Draft) -> Runner:
    """Returns `predict`, as a function that takes and returns arrays in the file's dtypes."""

    def predict(inputs: list[np.ndarray]) -> list[np.ndarray]:
        reals = draft.program.as_inputs(list(map(Port.decode, draft.inputs, inputs)))
        results = draft.program(DEVICE, list(map(tf.constant, reals)))
        # Adding 0 turns -0.0 into the 0.0 that a runtime dequantizes.
        pairs = zip(draft.outputs, results, strict=True)
        return [np.asarray(port.encode(np.asarray(y)) + 0, port.dtype) for port, y in pairs]

    return predict


def write_json(draft: Draft, report: ExportReport) -> ExportReport:
    """Writes the golden values beside `report.path`, and returns the report with their path.

    The expected outputs come from `predict`, so they do not depend on this machine's CPU.
    """
    if texts := [port.name for port in (*draft.inputs, *draft.outputs) if port.dtype == "object"]:
        raise ExportError(
            f"Golden values must be numbers, but {texts[0]!r} is text. Export without `golden`."
        )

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
