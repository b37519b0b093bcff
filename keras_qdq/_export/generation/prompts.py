"""Reading the prompts that `verify` gets."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_qdq._export.generation.text import TextFormat


class Prompt(NamedTuple):
    ids: list[int]
    text: str | None = None


def read_prompts(data: Any, text: TextFormat | None, vocabulary: int, length: int) -> list[Prompt]:
    """Takes strings, lists of ids, or a dict of ids and their mask; alone, or in any iterable."""
    prompts = []
    for entry in _entries(data):
        if isinstance(entry, str) and text is None:
            raise ValueError(
                "This model has no preprocessor, so the prompts in `verify` must be lists of token "
                f"ids. Received: {entry!r}"
            )
        prompt = (
            Prompt(text.encode(entry), entry) if text and isinstance(entry, str) else Prompt(entry)
        )
        if not 0 < len(prompt.ids) < length:
            raise ValueError(
                f"A prompt in `verify` has {len(prompt.ids):,} tokens. It needs from 1 to "
                f"{length - 1:,}, so that `context_length` leaves room for an answer."
            )
        if not 0 <= min(prompt.ids) <= max(prompt.ids) < vocabulary:
            raise ValueError(f"A prompt in `verify` has ids outside of 0 to {vocabulary - 1:,}.")
        prompts.append(prompt)
    if not prompts:
        raise ValueError("`verify` has no prompts. Pass a list such as ['Once upon a time'].")
    return prompts


def _entries(data: Any) -> list[Any]:
    data = data.numpy() if tf.is_tensor(data) else data
    if isinstance(data, str | bytes):
        return [data if isinstance(data, str) else data.decode()]
    if isinstance(data, Mapping) and "token_ids" in data:
        ids = np.atleast_2d(data["token_ids"])
        is_real = np.atleast_2d(data.get("padding_mask", np.ones_like(ids))).astype(bool)
        return [row[own].tolist() for row, own in zip(ids, is_real, strict=True)]
    if isinstance(data, Mapping) or not np.iterable(data):
        raise TypeError(
            "With `context_length`, `verify` takes prompts: strings, lists of token ids, or a "
            f"dict of 'token_ids' and 'padding_mask'. Received: an entry {data!r}"
        )
    parts = list(data)
    if parts and all(isinstance(part, int | np.integer) for part in parts):
        return [list(map(int, parts))]
    return [entry for part in parts for entry in _entries(part)]
