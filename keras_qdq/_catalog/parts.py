"""What expansions are made of: small layers of our own, and stand-ins for a layer's pieces."""

import contextlib
import inspect
import itertools
import json
import re
import warnings
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import keras

from keras_qdq._catalog.rows import is_float
from keras_qdq._internals import keras_api
from keras_qdq._saving import BaseLayer

Tensor: TypeAlias = keras.KerasTensor


class CannotExpand(Exception):
    """A layer can't be turned into a graph. The message completes "it stays float because"."""


def require_floats(*values: Any) -> None:
    """Operations on indices and flags are integer as they are."""
    if not all(is_float(x) for x in values if isinstance(x, keras.KerasTensor)):
        raise CannotExpand("it computes with integers")


def axes_of(x: Tensor, axis: Any) -> list[int]:
    """Returns an `axis` argument as a sorted list of axes that are not negative. None means all."""
    rank = len(x.shape)
    return sorted(n % rank for n in (range(rank) if axis is None else keras.tree.flatten(axis)))


def along(x: Tensor, axis: int, key: slice) -> Tensor:
    """Returns `x[:, ..., key]`, with the key at `axis`."""
    return x[(*[slice(None)] * axis, key)]


def first_line(error: Exception) -> str:
    """What went wrong, without the lines in which Keras names the layers that it was in."""
    lines = re.sub(r"\x1b\[\d+m", "", str(error)).splitlines()
    lines = [line.strip() for line in lines if not line.startswith("Exception encountered")]
    return f"{type(error).__name__}: {next(filter(None, lines), '')}".removesuffix(": ")


@contextlib.contextmanager
def starting_from(layer: keras.Layer, weights: list[Any]) -> Iterator[None]:
    """Spares `layer` drawing a kernel or a table as it builds, if `weights` will replace that."""

    def initial(shape: Any, dtype: Any = None) -> Any:
        alike = [w for w in weights if tuple(w.shape) == tuple(shape) and w.dtype == dtype]
        return alike[0].value.read_value() if alike else keras.ops.zeros(shape, dtype)

    plain = keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Embedding
    names = {"kernel_initializer", "embeddings_initializer"} & vars(layer).keys()
    own = {name: getattr(layer, name) for name in names if isinstance(layer, plain)}
    vars(layer).update(dict.fromkeys(own, initial))
    try:
        yield
    finally:
        vars(layer).update(own)


def policy_for(x: Tensor) -> str | None:
    """Returns the dtype policy under which a layer computes in the dtype of `x`."""
    if not is_float(x):
        return None
    return f"mixed_{x.dtype}" if x.dtype in ("float16", "bfloat16") else str(x.dtype)


class Parts:
    """Makes the layers that stand in for pieces of one source layer, once for all of its calls."""

    def __init__(self, source: keras.Operation, learnable: Container[int] = ()) -> None:
        self.source = source
        self.learnable = learnable
        """The ids of the model's weights that train, or that would if their layers did."""
        self.notes: list[str] = []
        """Where the steps can't do what Keras does with the source."""
        self._made: dict[Hashable, keras.Layer] = {}

    def call(self, name: str, cls: type, x: Tensor, *args: Any, **config: Any) -> Tensor:
        return self.make(name, cls, x, *args, **config)(x)

    def make(
        self,
        name: str,
        cls: type,
        x: Tensor,
        weights: Sequence[Any] = (),
        owner: keras.Layer | None = None,
        key: Hashable = None,
        **config: Any,
    ) -> keras.Layer:
        """A `cls(**config)` for `x` that holds the `weights` of `owner`, by default the source."""
        if (key := key or name) not in self._made:
            source = owner or self.source
            first = keras.tree.flatten(x)[0]  # An operation has no policy, and is never frozen.
            config.setdefault("dtype", getattr(source, "dtype_policy", policy_for(first)))
            part = cls(name=name, **{"trainable": getattr(source, "trainable", True), **config})
            given = [weight for weight in weights if weight is not None]
            with starting_from(part, given):
                part.build(keras.tree.map_structure(lambda own: own.shape, x))
            for own, weight in zip(part.weights, given, strict=True):
                keras_api.replace_weight(part, own, weight)
                # Saving goes by the layer's settings, and not by those of its weights.
                role = "depthwise" if name == "depthwise" else own.name
                for setting in ("regularizer", "constraint"):
                    if hasattr(part, f"{role}_{setting}"):
                        setattr(part, f"{role}_{setting}", getattr(weight, setting))
            self._made[key] = part
        return self._made[key]


class Primitive(BaseLayer):
    """A small layer of ours. Masks are passed explicitly between these.

    `fields` names its arguments. An attribute of the class gives one of them a default.
    """

    fields: tuple[str, ...] = ()

    def __init__(self, **kwargs: Any) -> None:
        values = {name: kwargs.pop(name) for name in self.fields if name in kwargs}
        super().__init__(**kwargs)
        for name, value in values.items():
            setattr(self, name, value)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return None

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{name: getattr(self, name) for name in self.fields}}


class Holder(Primitive):
    """Holds weights of a layer that was opened, and saves their regularizers and constraints."""

    def __init__(self, **kwargs: Any) -> None:
        settings = kwargs.pop("weight_settings", {})
        super().__init__(**kwargs)
        # As a string, it is safe from Keras's and TensorFlow's tracking.
        self._saved_settings = json.dumps(settings)

    def hold(self, name: str, shape: Any = None, **options: Any) -> keras.Variable:
        settings = json.loads(self._saved_settings).get(name, {})
        options |= keras.saving.deserialize_keras_object(settings)
        return self.add_weight(name=name, shape=shape or self.shape, **options)

    def get_config(self) -> dict[str, Any]:
        found: dict[str, dict[str, Any]] = {}
        for weight, kind in itertools.product(self.weights, ("regularizer", "constraint")):
            if (setting := getattr(weight, kind)) is None:
                continue
            cls = setting if inspect.isfunction(setting) else type(setting)
            is_builtin = cls.__module__.startswith("keras.")
            if is_builtin or ">" in keras.saving.get_registered_name(cls)[:-1]:
                config = keras.saving.serialize_keras_object(setting)
                found.setdefault(weight.name, {})[kind] = config
            else:
                warnings.warn(
                    f"The {kind} {cls.__name__!r} of a weight of an opened layer is not saved. "
                    "Register it with `keras.saving.register_keras_serializable`.",
                    stacklevel=2,
                )
        return {**super().get_config(), **({"weight_settings": found} if found else {})}
