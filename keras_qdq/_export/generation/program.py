"""A language model as a graph from tokens and their positions to logits."""

import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._decoding.decoder import Decoder
from keras_qdq._decoding.sequences import TRIAL_LENGTH, Tensors
from keras_qdq._export.generation.attention_form import standard_form, trial_positions
from keras_qdq._export.program import Program
from keras_qdq._export.result import ExportError
from keras_qdq._graph import Builder, Value
from keras_qdq._graph.shapes import product
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._hook import using_hook


class DecoderProgram(Program):
    """Each token is a row of its own, so that the number of rows is the graph's one free size.

    Rows meet only in `attention` nodes, which each format then connects to its cache.
    """

    def __init__(self, model: keras.Model, context_length: int) -> None:
        super().__init__(model, None, None, will_run=False)
        for quantizer in layers_of(self.model, FakeQuant):
            raise ExportError(
                f"Layer {self.owner(quantizer)!r} rounds its output to a calibrated range, and "
                "these runtimes keep float values between layers. Quantize the task with the "
                "scheme 'dynamic-int8' or 'dynamic-int4-g32', which needs no calibration."
            )
        self.check_trained()
        self.context_length, self.decoder = context_length, Decoder(self.model)
        self.input_specs = [tf.TensorSpec((None, 1), tf.int32)] * 2
        self.output_names = ["logits"]
        self._tables, masks = self._position_tables()
        self.forms = [standard_form(self.decoder, *own, context_length) for own in enumerate(masks)]

    @property
    def vocabulary_size(self) -> int:
        return int(self.decoder.graph.logits.shape[-1])

    @property
    def cache_bytes(self) -> int:
        per_token = sum(2 * form.key_heads * form.head_size for form in self.forms)
        return per_token * self.context_length * np.dtype(np.float32).itemsize

    def _position_tables(self) -> tuple[Tensors, list[Tensors]]:
        """Returns the whole tables, and a few rows of each attention's masks."""
        decoder, length = self.decoder, self.context_length
        tables = {key: tf.cast(y, tf.float32) for key, y in decoder.float_tables(length).items()}
        self._check_length_free(tables)
        of_flags = [table for table in decoder.tables if id(table.tensor) not in tables]

        # XLA computes the rows without the whole mask, whose size is the square of the length.
        @tf.function(jit_compile=True, autograph=False)
        def from_masks(positions: tf.Tensor) -> tuple[Tensors, list[Tensors]]:
            masks = [mask for own in decoder.masks for mask in own]
            whole = decoder.compute_tables([*of_flags, *masks], length)
            rows = [decoder.rows_of(own, whole, positions) for own in decoder.masks]
            return {id(table.tensor): whole[id(table.tensor)] for table in of_flags}, rows

        positions = tf.constant([trial_positions(length)])
        flags, masks = from_masks.get_concrete_function(positions)(positions)
        return tables | flags, masks

    def _check_length_free(self, tables: Tensors) -> None:
        """A file has one table for all lengths, so a short sequence must get its first rows."""
        count = min(TRIAL_LENGTH, self.context_length)
        for key, short in self.decoder.float_tables(count).items():
            start = tf.slice(tables[key], [0] * len(short.shape), short.shape)
            if not np.allclose(start, tf.cast(short, tf.float32), atol=1e-3):
                (table,) = (own.tensor for own in self.decoder.tables if id(own.tensor) == key)
                raise ExportError(
                    f"Layer {self.layer_behind(table)!r} encodes positions in another way at "
                    f"{self.context_length:,} tokens than at {count}, and a file has one encoding "
                    "for all lengths. Pass a `context_length` within the length that the model "
                    "was pretrained for."
                )

    def __call__(self, hook: Any, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        graph, (tokens, positions) = self.decoder.graph, inputs

        def attend(number: int, values: Tensors) -> tf.Tensor:
            attention, form = self.decoder.attentions[number], self.forms[number]
            shape = graph.shape_at(attention.output, -1, 1)

            def build(b: Builder, *operands: Value) -> Value:
                b = dataclasses.replace(b, origin=b.origin._replace(layer=attention.name))
                rows = [b.reshape(x, [-1, product(x.shape[1:])]) for x in operands]
                return b.reshape(b.attention(*rows, number=number, form=form), shape)

            return hook.record(build, *(values[id(x)] for x in attention[:3]))

        with using_hook(hook):
            return [self.decoder.run(tokens, positions, self._tables, attend)[id(graph.logits)]]
