"""Everything that keras_qdq needs from Keras and that Keras does not make public."""

import contextlib
import dataclasses
import functools
import inspect
import string
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import keras
import tensorflow as tf
from keras.src.backend.common import global_state, masking, stateless_scope
from keras.src.layers.layer import CallContext
from keras.src.layers.rnn.conv_lstm import ConvLSTMCell as ConvLSTMCell
from keras.src.models.functional import Functional as Functional
from keras.src.ops.node import Node
from keras.src.saving import object_registration
from keras.src.saving.saving_lib import H5IOStore
from keras.src.saving.serialization_lib import SafeModeScope
from keras.src.utils import naming

from keras_qdq._internals.tf_api import callers, without_autograph

get_mask = masking.get_keras_mask
set_mask = masking.set_keras_mask
in_stateless_scope = stateless_scope.in_stateless_scope

# Before 3.16, a call is recorded with the default of `training` as if that had been passed.
_RECORDS_DEFAULTS = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16)
# Since 3.16, a Functional model lets one call's `training=` reach all calls after it.
PINS_SPREAD_IN_GRAPHS = not _RECORDS_DEFAULTS
_ONE_INTERCEPTION = threading.RLock()


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One call of a layer or operation on symbolic tensors."""

    operation: keras.Operation
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[keras.KerasTensor]

    @property
    def inputs(self) -> list[keras.KerasTensor]:
        flat = keras.tree.flatten((self.args, self.kwargs))
        return [x for x in flat if isinstance(x, keras.KerasTensor)]


def producer(tensor: Any) -> Call | None:
    """Returns the call that made a symbolic tensor, or None for an input or any other value."""
    history = getattr(tensor, "_keras_history", None)
    if history is None or history.operation is None:
        return None
    node = history.operation._inbound_nodes[history.node_index]
    return None if node.is_input else _call_of(node)


def calls_of(model: keras.Model) -> list[Call]:
    """Returns the calls of a Functional model, in the order in which it runs them."""
    by_depth = sorted(model._nodes_by_depth.items(), reverse=True)
    nodes = [node for _, level in by_depth for node in level]
    return [_call_of(node) for node in nodes if node.operation and not node.is_input]


def graph_of(operation: keras.Operation) -> keras.Model | None:
    """Returns the Functional model that `operation` is, or that a Sequential model runs."""
    model = operation._functional if type(operation) is keras.Sequential else operation
    return model if is_functional(model) else None


def output_structure(model: keras.Model) -> Any:
    return model._outputs_struct


def serial_number(call: Call) -> int:
    """Returns a number that is larger for a call that was made later."""
    return int("0" + call.outputs[0].name.rpartition("_")[2].strip(string.ascii_letters))


def _call_of(node: Any) -> Call:
    kwargs = {name: value for name, value in node.arguments.kwargs.items() if value is not None}
    if _RECORDS_DEFAULTS and "training" in kwargs:
        parameter = inspect.signature(node.operation.call).parameters.get("training")
        if parameter is not None and parameter.default == kwargs["training"]:
            del kwargs["training"]
    return Call(node.operation, node.arguments.args, kwargs, node.outputs)


def call_like(call: Call, args: Any, kwargs: Any) -> list[keras.KerasTensor]:
    """Records the same call on other tensors of the same shapes, and returns its outputs.

    None of the operation's code runs.
    """
    outputs = [keras.KerasTensor(y.shape, y.dtype) for y in call.outputs]
    Node(call.operation, args, kwargs, outputs)
    return outputs


class Hooks(NamedTuple):
    """Replacements for Keras functions. Each takes the original function, then its arguments."""

    shape: Callable[..., Any]
    """Replaces `keras.ops.shape`."""
    operation: Callable[..., Any]
    """Replaces the call of an operation on symbolic tensors."""
    layer: Callable[..., Any]
    """Replaces any call of a layer."""
    layer_spec: Callable[..., Any]
    """Replaces the stage of a symbolic call that makes a layer's outputs."""


@contextlib.contextmanager
def intercepting(hooks: Hooks, is_active: Callable[[], bool]) -> Iterator[None]:
    """Patches Keras to call `hooks`, since Keras has no extension point for these calls.

    Other threads notice nothing, if `is_active` is false there.
    """
    places = [
        (keras.ops, "shape", hooks.shape),
        (keras.src.ops, "shape", hooks.shape),
        (keras.Operation, "symbolic_call", hooks.operation),
        (keras.Layer, "__call__", hooks.layer),
        (keras.Layer, "symbolic_call", hooks.layer_spec),
    ]
    with _ONE_INTERCEPTION, _hooking(places, is_active):
        yield


def replacing_ops_in_layers(
    functions: dict[str, Callable[..., Any]], is_active: Callable[[], bool]
) -> contextlib.AbstractContextManager[None]:
    """Makes Keras's own layers call these functions, in place of the `keras.ops` of those names."""
    hooks = {name: lambda _, *a, own=own, **k: own(*a, **k) for name, own in functions.items()}
    return _hooking([(keras.src.ops, name, hook) for name, hook in hooks.items()], is_active)


def replacing_random_draws(
    functions: dict[str, Callable[..., Any]], is_active: Callable[[], bool]
) -> contextlib.AbstractContextManager[None]:
    """Makes `keras.random` call these functions, with all arguments but the seed, by name.

    A draw whose seed is a number gives the same values every time, and stays as it is.
    """

    def draw(own: Callable[..., Any], original: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        given = dict(inspect.signature(original).bind(*args, **kw).arguments)
        return original(*args, **kw) if isinstance(given.pop("seed", None), int) else own(**given)

    backend = keras.src.backend.random
    places = [(backend, name, functools.partial(draw, own)) for name, own in functions.items()]
    return _hooking(places, is_active)


@contextlib.contextmanager
def _hooking(places: list[tuple[Any, str, Any]], is_active: Callable[[], bool]) -> Iterator[None]:
    """Patches each (owner, name) with a hook that takes the original and then its arguments."""

    def hooked(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
        def choose(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs) if is_active() else original(*args, **kwargs)

        return without_autograph(choose)

    with contextlib.ExitStack() as stack:
        for owner, name, hook in places:
            stack.enter_context(mock.patch.object(owner, name, hooked(getattr(owner, name), hook)))
        yield


def producer_name(tensor: keras.KerasTensor) -> str:
    """The name of the layer or operation that returned a symbolic tensor."""
    return tensor._keras_history.operation.name


def input_layer(tensor: keras.KerasTensor) -> keras.layers.InputLayer:
    return tensor._keras_history.operation


def is_functional(layer: keras.Operation) -> bool:
    """Whether `layer` is a graph of layers, with no code of its own around it."""
    return isinstance(layer, Functional) and type(layer).call is Functional.call


def sublayers(layer: keras.Operation, *, recursive: bool = True) -> list[keras.Layer]:
    """The layers inside `layer`, each once."""
    if not isinstance(layer, keras.Layer):
        return []
    return layer._flatten_layers(include_self=False, recursive=recursive)


def with_sublayers(layer: keras.Operation) -> list[keras.Layer]:
    """Returns the layer and then all layers inside it. A mere operation gives an empty list."""
    return [layer, *sublayers(layer)] if isinstance(layer, keras.Layer) else []


def walk(layer: keras.Layer, *names: str) -> Iterator[tuple[tuple[str, ...], keras.Layer]]:
    """Yields `layer` and its sublayers, once for each path of names that leads to them."""
    yield names, layer
    for child in sublayers(layer, recursive=False):
        yield from walk(child, *names, child.name)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def learnable_weights(layer: keras.Operation) -> list[keras.Variable]:
    """The weights, at any depth, that train once `layer.trainable` is set."""
    return [weight for part in with_sublayers(layer) for weight in part._trainable_variables]


def lora_weights(layer: keras.Layer) -> tuple[keras.Variable, ...]:
    """Returns the base weight and the two factors that LoRA adds to it, or () without LoRA."""
    if not getattr(layer, "lora_enabled", False):
        return ()
    name = "embeddings" if isinstance(layer, keras.layers.Embedding) else "kernel"
    return tuple(getattr(layer, n) for n in (f"_{name}", f"lora_{name}_a", f"lora_{name}_b"))


def set_trainable(layer: keras.Layer, value: bool) -> None:
    """Sets `trainable` on `layer` and its sublayers.

    A plain assignment skips the sublayers, if `layer` has that value already.
    """
    keras.Layer.trainable.fset(layer, value)


class DeeplyTrainable:
    """A mixin that makes an assignment to `trainable` always reach all sublayers."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainable":
            set_trainable(self, value)
            # A loop's body may have the value already, while the layers inside it do not.
            for part in sublayers(self):
                part.trainable = value
        else:
            super().__setattr__(name, value)


def set_untracked(layer: keras.Layer, **attributes: Any) -> None:
    """Sets attributes that neither Keras nor TensorFlow tracks as weights or sublayers."""
    vars(layer).update(attributes)


@functools.cache
def blank_model() -> keras.Model:
    """Returns a model with the attributes that Keras gives to any model, and no others."""
    inputs = keras.Input((), name="blank")
    return keras.Model(inputs, inputs, name="blank")


@contextlib.contextmanager
def adding_state(layer: keras.Layer) -> Iterator[None]:
    """Lets a built layer take a metric or a seed as an attribute."""
    with mock.patch.object(layer._tracker, "locked", False):
        yield


def replace_weight(layer: keras.Layer, old: keras.Variable, new: keras.Variable) -> None:
    """Makes `layer` hold `new` wherever it held `old`."""
    for store in (layer._trainable_variables, layer._non_trainable_variables):
        store[:] = [new if variable is old else variable for variable in store]
    vars(layer).update({name: new for name, value in vars(layer).items() if value is old})


def copy_operation(operation: keras.Operation) -> keras.Operation:
    """Returns a copy, not yet part of any graph, of an operation that is not a layer."""
    duplicate = object.__new__(type(operation))
    vars(duplicate).update(vars(operation), _inbound_nodes=[], _outbound_nodes=[])
    return duplicate


@contextlib.contextmanager
def calling_through(hook: Callable[..., Any], layers: list[keras.Layer]) -> Iterator[None]:
    """Replaces each layer's `call` by `hook`, which gets the layer and then the arguments."""
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(mock.patch.dict(vars(layer), call=functools.partial(hook, layer)))
        yield


def forget_calls(operation: keras.Operation) -> None:
    """Takes `operation` out of every graph that it was called in."""
    del operation._inbound_nodes[:], operation._outbound_nodes[:]


@contextlib.contextmanager
def forgetting_calls(layers: list[keras.Layer]) -> Iterator[None]:
    """Leaves no record in `layers` of the symbolic calls made inside."""
    records = [nodes for layer in layers for nodes in (layer._inbound_nodes, layer._outbound_nodes)]
    lengths = [len(nodes) for nodes in records]
    try:
        yield
    finally:
        for nodes, length in zip(records, lengths, strict=True):
            del nodes[length:]


@contextlib.contextmanager
def keeping_training_flag() -> Iterator[None]:
    """Stops an explicit `training=` from reaching the layers that are called afterwards."""
    context = global_state.get_global_attribute("current_call_ctx")
    training = context.get_value("training")
    try:
        yield
    finally:
        context.set_value("training", training)


@contextlib.contextmanager
def within_a_call(training: bool) -> Iterator[Callable[[], bool | None]]:
    """Acts as a layer called with `training`. Yields a reader of the flag for the next call."""
    outer, context = global_state.get_global_attribute("current_call_ctx"), CallContext(None)
    context.set_value("training", training)
    global_state.set_global_attribute("current_call_ctx", context)
    try:
        yield lambda: context.get_value("training")
    finally:
        global_state.set_global_attribute("current_call_ctx", outer)


class Substituting(keras.StatelessScope):
    """Replaces the values of some variables. All others are read and written as usual."""

    def get_current_value(self, variable: keras.Variable) -> Any:
        value, outer = super().get_current_value(variable), self.original_scope
        if tf.executing_eagerly() and tf.is_symbolic_tensor(value):
            value = None  # Under `tf.init_scope`, which steps out of the trace.
        return outer.get_current_value(variable) if value is None and outer else value

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        if self.original_scope:
            self.original_scope.add_update(update)
        else:
            update[0]._direct_assign(update[1])


class Redirecting(Substituting):
    """Sends the reads and writes of some variables to others, on this thread only."""

    def __init__(self, stand_ins: dict[int, Any], **options: Any) -> None:
        """`stand_ins` maps the id of each replaced Keras variable to a `tf.Variable`."""
        super().__init__(**options)
        self._stand_ins = stand_ins

    def get_current_value(self, variable: keras.Variable) -> Any:
        if (stand_in := self._stand_ins.get(id(variable))) is None:
            return super().get_current_value(variable)
        return tf.convert_to_tensor(stand_in)

    def add_update(self, update: tuple[keras.Variable, Any]) -> None:
        if (stand_in := self._stand_ins.get(id(update[0]))) is None:
            super().add_update(update)
        else:
            stand_in.assign(update[1])


def stored_value(variable: keras.Variable) -> tf.Tensor:
    """Returns the variable's real value, even if an open scope substitutes another."""
    return tf.convert_to_tensor(variable._value)


def outermost_layer() -> keras.Layer | None:
    """The layer or model whose call has led to the one that is running."""
    context = global_state.get_global_attribute("current_call_ctx")
    return context and context.entry_layer


def is_in_training_call() -> bool:
    """Whether the layer that is running got `training=True`, or is called by one that did."""
    context = global_state.get_global_attribute("current_call_ctx")
    return bool(context and context.get_value("training"))


def is_first_in_this_call() -> bool:
    """Returns True the first time that it is asked, in each call of an outermost layer."""
    context = global_state.get_global_attribute("current_call_ctx")
    is_first = context is not None and not hasattr(context, "seen_by_keras_qdq")
    if is_first:
        context.seen_by_keras_qdq = True
    return is_first


def has_logits(tensor: tf.Tensor) -> bool:
    return hasattr(tensor, "_keras_logits")


def is_saving_legacy_h5() -> bool:
    return bool(global_state.get_global_attribute("use_legacy_config"))


def save_as(cls: type, other: type) -> None:
    """Makes Keras write the registered name of `other` for the instances of `cls`."""
    object_registration.GLOBAL_CUSTOM_NAMES[cls] = keras.saving.get_registered_name(other)


def train_function_within(model: keras.Model, context: Callable[[], Any]) -> Any:
    """Returns a second training function, which runs each training step inside `context()`.

    The context is entered on each replica's thread.
    """
    duplicate = object.__new__(type(model))
    vars(duplicate).update(vars(model))

    def train_step(data: Any) -> Any:
        with context():
            return model.train_step(data)

    vars(duplicate).update(train_step=without_autograph(train_step))
    duplicate.make_train_function(force=True)
    return duplicate.train_function


def saved_key(layer: keras.Operation) -> str:
    """The name under which a weights file numbers the layers of this class."""
    return naming.to_snake_case(type(layer).__name__)


def first_input(layer: keras.Layer) -> keras.KerasTensor:
    """Returns the first input of the layer's first symbolic call."""
    return layer._inbound_nodes[0].input_tensors[0]


class WeightsLoading(NamedTuple):
    """The current position of Keras's walk through an HDF5 file."""

    holders: list[tuple[Any, Any]]
    """The object being loaded and the objects around it, each with its group of the file."""
    visited: set[int]

    @property
    def group(self) -> Any:
        return self.holders[0][1]

    def skip(self, objects: list[Any]) -> None:
        self.visited.update(map(id, objects))


def weights_being_loaded() -> WeightsLoading | None:
    """Returns Keras's position in the file, when called inside `load_own_variables`.

    The result is None unless Keras is reading a single HDF5 file.
    """
    walks = [frame.f_locals for frame in callers() if frame.f_code.co_name == "_load_state"]
    if not walks or type(store := walks[0]["weights_store"]) is not H5IOStore:
        return None
    holders = [(own["saveable"], store.h5_file.get(own["inner_path"] or "/", {})) for own in walks]
    return WeightsLoading(holders, walks[0]["visited_saveables"])


def objects_being_loaded() -> dict[Any, Any]:
    """Returns a registry that lasts for one `load_model`, or else a new, empty one."""
    registry = global_state.get_global_attribute("shared_objects/id_to_obj_map")
    return {} if registry is None else registry


def trusting_configs() -> contextlib.AbstractContextManager[None]:
    """Allows configs that hold code. Use it only for configs just taken from live objects."""
    return SafeModeScope(False)


def adopt_signature(wrapper: keras.Layer, wrapped: keras.Operation, *keywords: str) -> None:
    """Makes Keras treat a call of `wrapper` as one of `wrapped`, with some more keywords."""
    added = [inspect.Parameter(k, inspect.Parameter.KEYWORD_ONLY, default=None) for k in keywords]
    own = inspect.signature(wrapped.call).parameters.values()
    parameters = [p for p in own if p.name not in keywords] + added
    wrapper._call_signature = inspect.Signature(sorted(parameters, key=lambda p: p.kind))
    wrapper._allow_non_tensor_positional_args = True
    wrapper._convert_input_args = False


def carry_logits(source: tf.Tensor, target: tf.Tensor) -> None:
    """Keeps the logits from which Keras computes cross-entropy, if `source` has them."""
    if has_logits(source):
        target._keras_logits = source._keras_logits


def carry_attributes(source: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """Gives `target` the logits and the mask that Keras has attached to `source`."""
    carry_logits(source, target)
    if (mask := get_mask(source)) is not None:
        set_mask(target, mask)
    return target


def batch_moments(
    layer: keras.layers.BatchNormalization, x: tf.Tensor, mask: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a batch norm's differentiable moments, which honor masks and other replicas."""
    return layer._moments(x, mask)


def attention_gate(layer: keras.Layer) -> keras.Layer | None:
    return getattr(layer, "_gate_dense", None)


def attention_projections(layer: keras.Layer) -> list[keras.layers.EinsumDense]:
    """Returns the dense layers for the queries, the keys, the values and the output."""
    return [layer._query_dense, layer._key_dense, layer._value_dense, layer._output_dense]


def attention_steps(layer: keras.Layer) -> tuple[keras.Layer, keras.Layer]:
    """Returns an attention layer's softmax and dropout layers."""
    return layer._softmax, layer._dropout_layer


@contextlib.contextmanager
def attending_by(layer: keras.Layer, attend: Callable[..., Any]) -> Iterator[None]:
    """Replaces the stage between the projections, if it is that of `MultiHeadAttention`."""
    name = "_compute_attention"
    is_inherited = getattr(type(layer), name, None) is vars(keras.layers.MultiHeadAttention)[name]
    with mock.patch.dict(vars(layer), {name: attend}) if is_inherited else contextlib.nullcontext():
        yield


def is_higher_better(metric: Any) -> bool | None:
    """Returns whether higher values of `metric` are better, or None if it does not say."""
    if isinstance(metric, keras.Loss) or getattr(metric, "__module__", "").startswith(
        "keras.src.losses"
    ):
        return False
    return {"up": True, "down": False}.get(getattr(metric, "_direction", None) or "")
