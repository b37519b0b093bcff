"""Recognizing a model's attention as the standard one, for which runtimes have fast forms.

Its few parameters are measured by running the model's own layers, and the result is then tried.
"""

import math
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._decoding.decoder import Decoder
from keras_qdq._decoding.sequences import Tensors
from keras_qdq._export.result import ExportError
from keras_qdq.layers._control import effective_row

_SMALL_SCORE, _HUGE_SCORE = 2.0**-10, 2.0**30


class AttentionForm(NamedTuple):
    """`softmax(cap * tanh(scale * query @ key.T / cap)) @ value`, over the last `window` tokens.

    Consecutive query heads share one head of keys and values.
    """

    heads: int
    key_heads: int
    head_size: int
    scale: float = 1.0
    cap: float | None = None
    window: int | None = None

    def apply(self, query: np.ndarray, keys: np.ndarray, values: np.ndarray, at: int) -> np.ndarray:
        """Returns the output for one token at the position `at`."""
        seen = np.s_[max(at + 1 - (self.window or at + 1), 0) : at + 1]
        shape = -1, self.key_heads, self.head_size
        keys, values = (x.reshape(shape)[seen] for x in (keys, values))
        rows = query.reshape(self.key_heads, -1, self.head_size)
        scores = self.scale * np.einsum("kgd,tkd->kgt", rows, keys)
        scores = self.cap * np.tanh(scores / self.cap) if self.cap else scores
        weights = np.exp(scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True))
        return np.einsum("kgt,tkd->kgd", weights, values).ravel()


def trial_positions(length: int) -> list[int]:
    """The last comes first, since it shows the width of a window."""
    return [length - 1, length // 2, min(length - 1, 2), 0]


def standard_form(decoder: Decoder, number: int, masks: Tensors, length: int) -> AttentionForm:
    """`masks` have a row for each of the `trial_positions`. Raises if the attention is another."""
    attention, graph, positions = decoder.attentions[number], decoder.graph, trial_positions(length)
    softmaxes = [c for c in attention.on_scores if effective_row(c.operation).is_softmax]
    query_shape = graph.shape_at(attention.query, 1, len(positions))
    key_shape, value_shape = (graph.shape_at(x, 1, length) for x in attention[1:3])
    head_size = key_shape[-1]
    if len(softmaxes) != 1 or key_shape != value_shape or query_shape[-1] != head_size:
        raise _refusal(attention.name)
    form = AttentionForm(math.prod(query_shape[2:-1]), math.prod(key_shape[2:-1]), head_size)
    scores, weights = softmaxes[0].inputs[0], softmaxes[0].outputs[0]

    def run(*operands: np.ndarray) -> Tensors:
        query, key, value = (tf.constant(x, tf.float32) for x in operands)
        return decoder.attend(number, query, key, value, masks)

    def last_row(tensors: Tensors, x: keras.KerasTensor) -> np.ndarray:
        return np.asarray(tensors[id(x)]).reshape(-1, len(positions), length)[0, 0]

    def score_for(product: float) -> tuple[float, Tensors]:
        query = np.zeros(query_shape)
        query[..., 0] = product
        tensors = run(query, *[np.ones(key_shape, np.float32)] * 2)
        return float(last_row(tensors, scores)[-1]), tensors

    (small, tensors), (huge, _) = score_for(_SMALL_SCORE), score_for(_HUGE_SCORE)
    scale, window = small / _SMALL_SCORE, int(np.count_nonzero(last_row(tensors, weights)))
    form = form._replace(
        scale=scale,
        cap=huge if huge < scale * _HUGE_SCORE / 2 else None,
        window=window if window < length else None,
    )
    if scale <= 0 or form.heads % form.key_heads:
        raise _refusal(attention.name)
    normal = np.random.default_rng(0).standard_normal
    query = normal(query_shape, np.float32) * (4 / scale / math.sqrt(head_size))
    keys, values = normal(key_shape, np.float32), normal(key_shape, np.float32)
    found = np.reshape(run(query, keys, values)[id(attention.output)], (len(positions), -1))
    expected = [
        form.apply(own, keys, values, at) for own, at in zip(query[0], positions, strict=True)
    ]
    if not np.allclose(found, expected, atol=1e-3):
        raise _refusal(attention.name)
    return form


def _refusal(layer: str) -> ExportError:
    return ExportError(
        f"Layer {layer!r} is not the attention that these runtimes generate with: a softmax of "
        "scaled products, with a causal mask, and optionally grouped queries, a sliding window and "
        "a soft cap. A bias on the scores, as in ALiBi, is more than that. `generate` still works, "
        "and so does an export without `context_length`."
    )
