"""Stores a model's last diagnosis, by which `export` judges the model if it gets no data.

The diagnosis is saved with the model. It holds figures and messages, and none of the samples.
"""

import dataclasses
import json
from typing import Any

import keras
import numpy as np

from keras_qdq._diagnosis.errors import Comparison
from keras_qdq._diagnosis.findings import Diagnosis, adapted_quantizers, diagnose
from keras_qdq._diagnosis.tap import Tap
from keras_qdq._running import Sandbox, untraced
from keras_qdq.layers._control import target_holders
from keras_qdq.layers._float_weights import fingerprint

_RECORD = "diagnosis"
_FLAGS = ("enabled", "live", "statistics_live")


def examine(model: keras.Layer, batches: list[Any]) -> Diagnosis:
    """Diagnoses the model without changing it. Only a ruined model is traced for `diagnose`."""
    with Sandbox(model):
        plain = Comparison(model, batches, untraced(model))
        if plain.is_ruinous and (
            not (adapted := adapted_quantizers(model))
            or Comparison(model, batches, untraced(model), always_on=adapted).is_ruinous
        ):
            return diagnose(model, batches, Tap(model))
        return Diagnosis(plain.worst_error(plain.rounded))


def remember(model: keras.Layer, diagnosis: Diagnosis) -> None:
    text = json.dumps([_fingerprint(model), dataclasses.asdict(diagnosis)])
    target_holders(model)[0].records[_RECORD] = np.frombuffer(text.encode(), np.uint8)


def recall(model: keras.Layer) -> Diagnosis | None:
    """Returns the stored diagnosis, or None if there is none or weights or ranges have changed."""
    if (record := target_holders(model)[0].records.get(_RECORD)) is None:
        return None
    then, fields = json.loads(record.tobytes())
    return Diagnosis(**fields) if then == _fingerprint(model) else None


def _fingerprint(model: keras.Layer) -> int:
    return fingerprint(weight for weight in model.weights if weight.name not in _FLAGS)
