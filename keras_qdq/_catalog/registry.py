"""Registers the traits (`Row`) and expansions of layers, and looks them up."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras

from keras_qdq._catalog.rows import Range, Row
from keras_qdq._catalog.views import VIEWS, View
from keras_qdq._schemes import check_choice

RowRule: TypeAlias = Row | Callable[[Any], Row | None]
"""A layer's traits, or a function that chooses them from the layer's settings."""


class Expansion(NamedTuple):
    """Expands a compound layer into the basic layers that an integer device runs."""

    expand: Callable[..., Any]
    """Takes `Parts` and the layer's arguments. Raises `CannotExpand` for unsupported settings."""
    in_any_scheme: bool = False
    """Whether the layer is expanded under any scheme, and not only with integer activations."""
    takes_weights: bool = False
    """Whether a weight among the arguments arrives as its variable, and not as a tensor."""
    needs_fixed_sizes: bool = False
    """Whether Keras's own layer fails, or is wrong, in a trace where its input has a free size."""

    def applies_in_float(self, args: Sequence[Any]) -> bool:
        is_free = any(None in x.shape[1:] for x in args if isinstance(x, keras.KerasTensor))
        return self.in_any_scheme or (self.needs_fixed_sizes and is_free)


class Usage(NamedTuple):
    """One call of a layer."""

    layer: Any
    shapes: list[tuple[int | None, ...]]
    """The shapes of its operands."""
    is_masked: bool = False


class DeviceOp(NamedTuple):
    """The one integer op that does all of a call's work, in `predict` and in the file."""

    name: str
    """An op of `_graph/ops.py`; or "linear", or "move" for a layer that computes nothing."""
    attrs: Mapping[str, Any] = {}
    arrange: Callable[..., Sequence[Any]] | None = None
    """Rearranges the layer's operands into the op's operands, without computing anything."""

    @property
    def computes(self) -> bool:
        return self.name not in ("linear", "move")


OpRule: TypeAlias = Callable[[Usage], DeviceOp | None]

LAYERS: dict[str, RowRule] = {}
"""The traits of layers, by their name in `keras.layers`."""
OPERATIONS: dict[str, RowRule] = {}
"""The traits of operations, by the name of the class behind the function of `keras.ops`."""
FUNCTIONS: dict[str, Row] = {}
"""The traits of functions, by their name in `keras.activations` or `keras.ops`."""
EXPANSIONS: dict[type | str, Expansion] = {}
"""The expansions, by a layer's class, an operation's class name, or a function's name."""
SETTINGS = ("__class__", "activation", "interpolation", "max_value", "negative_slope", "threshold")
"""The attributes of a layer that decide which traits it has."""
REGISTERED: dict[type, Row] = {}
"""The traits of the classes that users have passed to `register_layer`."""
EXPORT_CHANGES: dict[type | str, Callable[[Any], None]] = {}
"""The changes that export makes to its own copy of a layer, by class or operation name."""
MASK_READERS: list[type] = []
"""The layers that look for a mask on their input tensors, and not among their arguments."""
_BY_CLASS: dict[type, RowRule] = {}
_DEVICE_OPS: dict[str, OpRule] = {}


def add_layers(row: RowRule, names: str) -> None:
    """Registers traits for Keras layers by name, skipping classes that this Keras lacks."""
    LAYERS.update(dict.fromkeys(names.split(), row))
    add_classes(row, *(getattr(keras.layers, n) for n in names.split() if hasattr(keras.layers, n)))


def linear_row(view: type[View]) -> Row:
    VIEWS[view.__name__] = view
    return Row(linear=view.__name__, absorbs_clamp=True)


def add_classes(row: RowRule, *classes: type) -> None:
    _BY_CLASS.update(dict.fromkeys(classes, row))


def add_operations(row: RowRule, names: str) -> None:
    OPERATIONS.update(dict.fromkeys(names.split(), row))


def add_function(row: Row, name: str) -> None:
    """Registers the traits of a function, both as an activation and as an operation."""
    FUNCTIONS[name] = OPERATIONS["".join(map(str.capitalize, name.split("_")))] = row


def runs_as(names: str) -> Callable[[OpRule], OpRule]:
    """Returns a decorator that registers how to choose the `DeviceOp` for these class names."""

    def enter(rule: OpRule) -> OpRule:
        _DEVICE_OPS.update(dict.fromkeys(names.split(), rule))
        return rule

    return enter


def expands(*kinds: type | str, **facts: bool) -> Callable[[Any], Any]:
    """Returns a decorator that registers an expansion. The `facts` are fields of `Expansion`."""

    def enter(expand: Any) -> Any:
        EXPANSIONS.update(dict.fromkeys(kinds, Expansion(expand, **facts)))
        return expand

    return enter


def register_layer(
    layer_class: type, *, weights: Mapping[str, int | None] | None = None, output: str = "own"
) -> None:
    """Tells keras_qdq how to quantize a custom layer as a whole, without tracing it.

    Layers written with `keras.ops` are traced, and need no registration.

    Args:
        layer_class: The layer's class, a subclass of `keras.Layer`.
        weights: Maps the name of each attribute that holds a weight to quantize to the weight's
            output-channel axis, or to `None` for one scale for the whole weight.
        output: `"own"` if the output needs a range of its own, or `"input"` if the layer only
            moves or selects its input's values.

    Raises:
        TypeError: If `layer_class` is not a layer class, or `weights` is not a mapping.
        ValueError: If `output` is neither `"own"` nor `"input"`.

    Examples:
        >>> class Projection(keras.layers.Layer):
        ...     def build(self, shape):
        ...         self.w = self.add_weight(shape=(shape[-1], 16))
        ...     def call(self, x):
        ...         return tf.matmul(x, self.w)
        >>> register_layer(Projection, weights={"w": -1})
    """
    if not (isinstance(layer_class, type) and issubclass(layer_class, keras.Layer)):
        raise TypeError(
            f"`layer_class` must be a subclass of keras.Layer. Received: {layer_class!r}"
        )
    if not isinstance(weights, Mapping | None):
        raise TypeError(
            "`weights` must map attribute names to axes, as in {'kernel': -1}. "
            f"Received: weights={weights!r}"
        )
    check_choice("output", output, ("own", "input"))
    row = Row(Range.OWN if output == "own" else Range.OPERANDS, weights=dict(weights or {}))
    REGISTERED[layer_class] = _BY_CLASS[layer_class] = row


def row_of(operation: keras.Operation) -> Row | None:
    """Returns the traits of `operation`, or None if the catalog does not know it."""
    if cls := known_class(operation, _BY_CLASS):
        rule: RowRule | None = _BY_CLASS[cls]
    else:
        rule = OPERATIONS.get(operation_name(operation) or "")
    row = rule(operation) if callable(rule) else rule
    is_unfit = row is not None and row.view and operation.built and not row.view(operation).fits()
    return None if is_unfit else row


def device_op_of(row: Row, usage: Usage) -> DeviceOp | None:
    """Returns the single integer op that does all of the call's work, or None if there is none."""
    if row.view:
        return DeviceOp("linear")
    if row.clamp or (row.inherits_range and not row.makes_values):
        return DeviceOp("move")
    if row.function:
        return _function_op(row.function, usage.layer) if len(usage.shapes) == 1 else None
    cls = known_class(usage.layer, _BY_CLASS)
    rule = _DEVICE_OPS.get(cls.__name__ if cls else operation_name(usage.layer) or "")
    return rule(usage) if rule else None


def _function_op(name: str, layer: keras.Operation) -> DeviceOp:
    """Returns the op of an elementwise function, with the layer's settings.

    An `Activation` layer has no settings, so it gets the defaults of its function.
    """
    is_usual = name != "elu" or getattr(layer, "alpha", 1) == 1  # Runtimes have no other ELU.
    settings = {
        "leaky_relu": {"slope": float(getattr(layer, "negative_slope", 0.2))},
        "gelu": {"approximate": getattr(layer, "approximate", False)},
    }
    return DeviceOp("function", {"name": name if is_usual else "", **settings.get(name, {})})


def function_row(function: Any) -> Row | None:
    """Returns the traits of one of Keras's activation functions, or None for any other function."""
    is_builtin = getattr(function, "__module__", "").startswith("keras.")
    return FUNCTIONS.get(getattr(function, "__name__", "")) if is_builtin else None


def expansion_of(operation: keras.Operation) -> Expansion | None:
    row = row_of(operation)
    kinds = known_class(operation, EXPANSIONS), row and row.function, operation_name(operation)
    return next((EXPANSIONS[kind] for kind in kinds if kind in EXPANSIONS), None)


def change_for_export(operation: keras.Operation) -> None:
    for kind in (*type(operation).__mro__, operation_name(operation)):
        if kind in EXPORT_CHANGES:
            EXPORT_CHANGES[kind](operation)


def known_class(operation: keras.Operation, known: Container[Any]) -> type | None:
    """Returns the nearest class of `operation` that is in `known`.

    Returns None if there is no such class, or if a subclass overrides what that class computes.
    """
    for cls in type(operation).__mro__:
        if cls in known:
            return cls
        if not cls.__module__.startswith("keras.src.layers") and _overrides_a_step(cls):
            break
    return None


def _overrides_a_step(cls: type) -> bool:
    """Whether `cls` replaces `call`, or a private method such as `_compute_attention`."""
    private = [name for name in vars(cls) if name.startswith("_") and not name.startswith("__")]
    inherited = [getattr(base, name, None) for base in cls.__bases__ for name in private]
    return bool({"call", "convolution_op"} & vars(cls).keys()) or any(map(callable, inherited))


def operation_name(operation: keras.Operation) -> str | None:
    """Returns the class name of a built-in Keras operation such as `x + y`, or else None."""
    is_builtin = type(operation).__module__.startswith("keras.")
    return type(operation).__name__ if is_builtin and not is_layer(operation) else None


def is_layer(operation: keras.Operation) -> bool:
    return isinstance(operation, keras.Layer)


def is_custom(operation: keras.Operation) -> bool:
    """Whether `operation` is a layer that may run any code: an unknown or user-registered one."""
    cls = known_class(operation, _BY_CLASS)
    is_registered = cls is not None and not cls.__module__.startswith(("keras.", "keras_qdq."))
    return is_layer(operation) and (is_registered or row_of(operation) is None)
