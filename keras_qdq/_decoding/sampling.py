"""The loop of `generate`, for a keras-hub sampler."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_qdq._decoding.decoder import Cache, Decoder


def sample(
    decoder: Decoder, sampler: Any, inputs: dict[str, Any], stop_token_ids: Sequence[int] | None
) -> dict[str, tf.Tensor]:
    """Fills the padding of each prompt with new tokens, as a task's `generate_step` does."""
    tokens, is_prompt = inputs["token_ids"], tf.cast(inputs["padding_mask"], tf.bool)
    (batch, length), graph = keras.ops.shape(tokens), decoder.graph
    tables = decoder.all_tables(length)
    shortest = tf.reduce_min(tf.reduce_sum(tf.cast(is_prompt, tf.int32), axis=1))
    empty = decoder.empty_cache(batch, length)
    values, cache = decoder.call_with_cache(tokens[:, :shortest], empty, 0, tables)
    hidden = tf.pad(values[id(decoder.hidden)], [(0, 0), (0, length - shortest), (0, 0)])
    hidden.set_shape([tokens.shape[0], length, None])

    def next_token(tokens: tf.Tensor, cache: Cache, index: Any) -> tuple[Any, Any, Cache]:
        newest = tf.gather(tokens, index - 1, axis=1)[:, None]
        values, cache = decoder.call_with_cache(newest, cache, index - 1, tables)
        return values[id(graph.logits)][:, 0], values[id(decoder.hidden)][:, 0], cache

    tokens = sampler(
        next=next_token,
        prompt=tokens,
        cache=cache,
        index=shortest,
        mask=is_prompt,
        stop_token_ids=stop_token_ids,
        hidden_states=hidden,
    )
    stops = tf.constant(list(stop_token_ids or ()), tokens.dtype)
    is_stop = tf.reduce_any(tokens[..., None] == stops, axis=-1) & ~is_prompt
    stops_before = tf.cumsum(tf.cast(is_stop, tf.int32), axis=1, exclusive=True)
    return {"token_ids": tokens, "padding_mask": stops_before == 0}
