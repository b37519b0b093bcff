"""The building blocks of expansions: small layers of ours, and a factory for a layer's parts."""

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
    """A layer can't be expanded into a graph. The message completes "it stays float because"."""


def require_floats(*values: Any) -> None:
    """Raises `CannotExpand` for indices and flags, whose operations are integer already."""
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
    """Returns the error's type and first line, skipping the lines in which Keras names layers."""
    lines = re.sub(r"\x1b\[\d+m", "", str(error)).splitlines()
    lines = [line.strip() for line in lines if not line.startswith("Exception encountered")]
    return f"{type(error).__name__}: {next(filter(None, lines), '')}".removesuffix(": ")


@contextlib.contextmanager
def starting_from(layer: keras.Layer, weights: list[Any]) -> Iterator[None]:
    """Keeps `layer` from drawing a random kernel or table at build, as `weights` replace it."""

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
    """Makes the layers that replace the parts of one source layer. All of its calls share them."""

    def __init__(self, source: keras.Operation, learnable: Container[int] = ()) -> None:
        self.source = source
        self.learnable = learnable
        """The ids of the model's weights that are trainable, or would be if their layers were."""
        self.notes: list[str] = []
        """Notes for the user on where the expansion behaves differently from the source layer."""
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
        """Returns a `cls(**config)`, built for `x`, that holds the given `weights`.

        The weights belong to `owner`, which is the source layer by default.
        """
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
                # Saving reads these settings from the layer, and not from its weights.
                role = "depthwise" if name == "depthwise" else own.name
                for setting in ("regularizer", "constraint"):
                    if hasattr(part, f"{role}_{setting}"):
                        setattr(part, f"{role}_{setting}", getattr(weight, setting))
            self._made[key] = part
        return self._made[key]


class Primitive(BaseLayer):
    """The base class of our small layers. Masks are passed between them explicitly.

    `fields` names the constructor's arguments. A class attribute of the same name gives an argument
    its default.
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
    """Holds weights of an expanded layer, and saves their regularizers and constraints."""

    def __init__(self, **kwargs: Any) -> None:
        settings = kwargs.pop("weight_settings", {})
        super().__init__(**kwargs)
        # A string is safe from the attribute tracking of Keras and TensorFlow.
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
                    f"The {kind} {cls.__name__!r} of the weight {weight.name!r} is not saved. "
                    "Register it with `keras.saving.register_keras_serializable`.",
                    stacklevel=2,
                )
        return {**super().get_config(), **({"weight_settings": found} if found else {})}
