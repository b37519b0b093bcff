"""The hook that records each layer call of a model as graph nodes, instead of running it.

The recorded nodes compute in float, between `dequantize` and `quantize` nodes. Training simulates
the same computation, and `find_integer_ops` turns it into integer ops.
"""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._export.backend import Contents
from keras_qdq._export.capture.recording import RecordedTrace, builder_of, recording_ops, type_of
from keras_qdq._export.program import Program, ResultNames, StockHook
from keras_qdq._export.result import ExportError
from keras_qdq._formats import Format, Grid, QuantizedTensor
from keras_qdq._graph import Builder, Graph, Value, constant, graph_input
from keras_qdq._internals import keras_api, tf_api
from keras_qdq.layers._activation_quantizer import ActivationQuantizer
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._exact_linear import has_narrow_sums
from keras_qdq.layers._exact_operations import device_call, foreign_operands
from keras_qdq.layers._exactness import exact_kernels
from keras_qdq.layers._hook import (
    LinearStep,
    OperationStep,
    Pending,
    WeightQuantizer,
    without_quantizers,
)
from keras_qdq.layers._links import Source
from keras_qdq.layers._loop import LoopStep
from keras_qdq.layers._plan import Arithmetic, WeightSlot
from keras_qdq.layers._storage import packed_bits
from keras_qdq.ops._library import stock_graphs


class CaptureHook(StockHook):
    def __init__(self, program: Program, contents: Contents) -> None:
        self._program, self._contents, self._target = program, contents, program.target
        self._names = ResultNames()
        self._results: dict[str, tf.Tensor] = {}
        """The results that `verify` can compare. No runtime exposes the tensors inside a loop."""
        self._is_in_loop = False
        self._grids: dict[Any, Grid] = {}

    def trace(self) -> tuple[RecordedTrace, list[str]]:
        """Runs the program. Returns its trace, and a name for each output."""
        program, model, origins = self._program, self._program.model, self._program.origins
        for layer in layers_of(model, keras.Layer):
            if hasattr(layer, "lookup_table"):
                raise ExportError(
                    f"Layer {layer.name!r} has a lookup table, which only a SavedModel can hold. "
                    "Look the values up before the model, or export with format='saved_model'."
                )
        with stock_graphs(), tf_api.scratch_graph() as graph:
            self._trace = trace = RecordedTrace(graph, origins, [w.value for w in model.weights])
            specs = program.input_specs
            trace.inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs]
            with origins.following(graph) as trace.origins, recording_ops(trace, model):
                trace.outputs = list(map(tf.convert_to_tensor, program(self, trace.inputs)))
        if self._contents is not Contents.EVERY_LAYER:
            return trace, program.output_names
        live = trace.live_ops()
        results = {name: y for name, y in self._results.items() if y.op in live}
        trace.outputs = list(results.values())
        return trace, list(results)

    def record(self, build: Any, *inputs: tf.Tensor) -> tf.Tensor:
        """Lets a program add nodes that no layer makes."""
        return self._trace.record(build, *inputs)

    def _expose(self, y: tf.Tensor, layer: str) -> tf.Tensor:
        if not self._is_in_loop:
            self._results[self._names.next_for(layer)] = y
        return y

    def _grid(self, source: Source | None) -> Grid | None:
        """Returns the grid of `source`, or None if it is float.

        Quantizers that share a range get the same object, since a grid with no range yet equals
        only itself.
        """
        if source is None or self._contents is Contents.FLOAT_MODEL:
            return None
        quantizer, fmt = source.quantizer, source.format
        is_table = isinstance(quantizer, WeightQuantizer)
        key = id(quantizer.live if is_table else quantizer.sharing.group), fmt
        if key not in self._grids:
            if not is_table:  # The rows of an embedding table keep the format of its weights.
                self._refuse(self._target.objection_to_activations(fmt), quantizer)
            self._grids[key] = Grid.of(fmt, 0)
            if self._contents is not Contents.STRUCTURE if is_table else quantizer.has_range():
                with tf.init_scope(), keras_api.Substituting([(quantizer.enabled, 1.0)]):
                    grid = Grid.of(fmt, *source.scale_and_zero_point())
                self._grids[key] = self._checked(grid, quantizer)
        return self._grids[key]

    def _checked(self, grid: Grid, quantizer: Any) -> Grid:
        if grid.zero_point.any():
            self._refuse(self._target.objection_to_zero_point(grid.element), quantizer)
        return grid

    def _refuse(self, objection: str | None, quantizer: Any) -> None:
        if objection:
            raise ExportError(f"Layer {self._program.owner(quantizer)!r} has {objection}")

    def _rounded(self, x: tf.Tensor, source: Source | None) -> tf.Tensor:
        if (grid := self._grid(source)) is None:
            return x
        real = tf.cast(x, tf.float32)
        y = self._trace.record(lambda b, x: b.dequantize(b.quantize(x, grid=grid)), real, like=real)
        keras_api.set_mask(y, keras_api.get_mask(x))
        return y

    def run(self, step: LinearStep | OperationStep, args: Any, kwargs: Any, training: bool) -> Any:
        if self._contents is Contents.FLOAT_MODEL:
            step = without_quantizers(step)
        self._step = step
        return super().run(step, args, kwargs, training)

    def activation(self, quantizer: ActivationQuantizer, x: Pending, training: bool) -> tf.Tensor:
        y = self._rounded(self.value(x), Source(quantizer))
        return self._expose(y, self._program.owner(quantizer))

    def state(self, x: tf.Tensor, source: Source | None, layer: str) -> tf.Tensor:
        return self._rounded(x, source)

    def weight(self, quantizer: WeightQuantizer, slot: WeightSlot, training: bool) -> tf.Tensor:
        if self._contents is Contents.FLOAT_MODEL:
            return slot.value()
        if self._contents is Contents.STRUCTURE:
            weight = _zero_weight(quantizer.format, quantizer.weight_shape)
        else:
            with tf.init_scope():
                weight = quantizer.deployed(slot.value())
            self._program.on_weights(weight.codes.size)
        grid = self._grids.setdefault((id(quantizer.live), quantizer.format), weight.grid)
        grid, shape = self._checked(grid, quantizer), weight.codes.shape
        packed = packed_bits(self._step, grid.format, shape, self._target)
        codes = constant(weight.codes, grid, role="weight", packed_bits=packed)
        return self._trace.record(lambda b: b.dequantize(codes))

    def linear(self, step: LinearStep, x: tf.Tensor, training: bool) -> Pending:
        kernel, bias, is_narrow = self._deployed(step)
        clamp = step.plan.clamp if step.plan.relu else None
        if step.placement.prepares_input and bias is not None:  # Two ops, as in `exact_scaling`.
            y = self._trace.record(lambda b, x: b.add(b.multiply(x, kernel), bias, clamp=clamp), x)
            return Pending(y)
        attrs: dict[str, Any] = {"clamp": clamp, "has_narrow_sums": is_narrow or None}
        if step.dynamic and step.weights:
            is_shared = step.placement.sites > 1 or bool(step.placement.tied)
            attrs |= {"dynamic": step.dynamic, "is_shared": is_shared}
        packed = None
        if isinstance(kernel, QuantizedTensor):
            fmt = kernel.grid.format
            packed = packed_bits(step, fmt, kernel.codes.shape, self._target)
            if fmt.group_size:
                objection = self._target.objection_to_groups(fmt, step.dynamic is not None)
                self._refuse(objection, step.weights[0])
        y = self._trace.record(builder_of(step, kernel, bias, packed, attrs), x)
        has_no_grid = step.weights and step.plan.arithmetic is not Arithmetic.INTEGER
        return Pending(self._expose(y, step.path) if has_no_grid else y)

    def _deployed(self, step: LinearStep) -> tuple[Any, np.ndarray | None, bool]:
        """Returns the kernel, the bias, and whether 16-bit inputs are summed in 32 bits."""
        if self._contents is Contents.STRUCTURE and (fmt := step.kernel_format()):
            shape = step.weights[0].weight_shape if step.weights else (step.channels,)
            return _zero_weight(fmt, shape), None, False
        with tf.init_scope():
            kernel, bias = step.deployed()
            is_narrow = bool(exact_kernels(step)) and has_narrow_sums(step)
        self._program.on_weights(sum(math.prod(q.weight_shape) for q in step.weights))
        return kernel, bias, is_narrow

    def operation(self, step: OperationStep, args: Any, kwargs: Any, training: bool) -> Any:
        if exact_kernels(step):  # Requantize the same operands that `predict` requantizes.
            flat = keras.tree.flatten(args)
            for n in foreign_operands(step):
                flat[n] = self._rounded(flat[n], Source(step.outputs[0]))
            args = keras.tree.pack_sequence_as(args, flat)
        op = step.link.op
        if op and op.computes and step.outputs and (exact_kernels(step) or op.name == "softmax"):
            operands, attrs = device_call(step, args)
            return self._trace.record(lambda b, *x: b.op(op.name, *x, **attrs), *operands)
        # The target's integer kernel breaks the ties itself.
        if step.plan.row.has_ties and self._target.has_integer_moves:
            return step.layer(*args, **kwargs)
        return super().operation(step, args, kwargs, training)

    def loop(
        self, step: LoopStep, x: tf.Tensor, valid: Any, states: list[tf.Tensor], training: bool
    ) -> list[tf.Tensor]:
        sequences = [x] if valid is None else [x, valid]
        count, was_in_loop = len(sequences), self._is_in_loop
        grids = list(map(self._grid, (step.frame, *[None] * (count - 1), *step.states)))
        types = [type_of(own)._replace(shape=(x.shape[0], *own.shape[2:])) for own in sequences]
        types += [type_of(state)._replace(shape=(x.shape[0], *state.shape[1:])) for state in states]
        arguments = [graph_input(t.on(g) if g else t) for t, g in zip(types, grids, strict=True)]
        inside = self._trace.record(lambda b: list(map(b.floats, arguments)))
        self._is_in_loop = True
        returns = step.advance(inside[0], inside[1] if count > 1 else None, inside[count:], False)
        self._is_in_loop, result_grids = was_in_loop, [self._grid(step.output), *grids[count:]]

        def build(b: Builder, *values: Value) -> list[Value]:
            pairs = zip(values, grids + result_grids, strict=True)
            codes = [b.quantize(value, grid=grid) if grid else value for value, grid in pairs]
            inputs, body = codes[: len(grids)], Graph(arguments, codes[len(grids) :])
            batch = b.sizes(inputs[0])[0]
            for n, state in enumerate(inputs[count:], count):
                if state.shape[0] != x.shape[0]:  # One state may serve the whole batch.
                    inputs[n] = b.broadcast(state, b.vector(batch, *b.sizes(state)[1:]))
            y = body.outputs[0].type
            y = y._replace(shape=(*x.shape[: 1 + step.return_sequences], *y.shape[1:]))
            attrs = {name: getattr(step, name) for name in ("go_backwards", "return_sequences")}
            attrs |= {"sequences": count, "body": body}
            results = b.node("loop", inputs, [y, *(own.type for own in arguments[count:])], attrs)
            return list(map(b.floats, results))

        results = self._trace.record(build, *sequences, *states, *returns)
        return [self._expose(y, step.path) if step.output else y for y in results]


def _zero_weight(fmt: Format, shape: tuple[int, ...]) -> QuantizedTensor:
    """Returns an all-zero stand-in for a weight. It takes no memory."""
    grid = Grid.of(fmt, np.zeros(fmt.scale_shape(shape), np.float32))
    return QuantizedTensor(np.broadcast_to(grid.dtype(0), shape), grid)
