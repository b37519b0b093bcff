"""What users ask for: specs, schemes, and the rules that assign them to layers."""

import dataclasses
import difflib
from collections.abc import Iterable
from typing import Any, Literal

import keras

from keras_qdq._formats import Format, IntType

OBSERVERS = ("peak", "minmax", "ema")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that names the choices that resemble `word`, or an empty string."""
    near = difflib.get_close_matches(word, sorted(set(choices)), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def check_choice(name: str, value: Any, choices: Iterable[Any]) -> None:
    choices = list(choices)
    if value not in choices:
        hint = did_you_mean(str(value), map(str, choices))
        raise ValueError(f"`{name}` must be one of {choices}.{hint} Received: {name}={value!r}")


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        check_choice(name, value, (False, True))


def check_num_bits(num_bits: Any) -> None:
    if num_bits not in range(2, 17) or isinstance(num_bits, float):
        raise ValueError(
            f"`num_bits` must be an integer from 2 to 16. Received: num_bits={num_bits!r}"
        )


@dataclasses.dataclass(frozen=True)
class QuantSpec:
    """The integer format of one tensor, and the way in which its range is found.

    Args:
        num_bits: The width of the integers, from 2 to 16.
        symmetric: Whether the zero point is fixed at 0.
        narrow_range: Whether to leave out the lowest integer, as in -127 to 127.
        per_channel: Whether each output channel has a scale, instead of one for the whole tensor.
        observer: How an activation's range is found. `"peak"` keeps the widest range seen in
            training, and starts anew if typical batches become under half as wide. `"minmax"` keeps
            the widest range ever seen. `"ema"` is a moving average. `layers.FakeQuant` has the
            details of these three. `"dynamic"` takes the range from each sample, at run time.
            Weights need no observer.
        learn_range: Whether the optimizer trains the range. `layers.FakeQuant` has the formula.
        power_of_two: Whether each scale is rounded up to a power of two, in training too.
        group_size: For weights only. In the kernels of dense layers and convolutions, each run of
            this many inputs of an output channel gets a scale. The last run may be shorter.
            Embeddings, tied heads and all other weights then get 8 bits, with a scale per channel.

    Raises:
        ValueError: If an argument is invalid, or if `observer="dynamic"` is combined with
            `learn_range`, `per_channel` or `power_of_two`.

    Examples:
        >>> QuantSpec(4, symmetric=True, per_channel=True)
        QuantSpec(4, symmetric=True, per_channel=True)
    """

    num_bits: int = 8
    """The width of the integers, from 2 to 16."""
    symmetric: bool = False
    """Whether the zero point is fixed at 0."""
    narrow_range: bool = False
    """Whether the lowest integer is left out, as in -127 to 127."""
    per_channel: bool = False
    """Whether each output channel has a scale, instead of one for the whole tensor."""
    observer: str = "peak"
    """How an activation's range is found: `"peak"`, `"minmax"`, `"ema"` or `"dynamic"`."""
    learn_range: bool = False
    """Whether the optimizer trains the range."""
    power_of_two: bool = False
    """Whether each scale is rounded up to a power of two."""
    group_size: int | None = None
    """How many weights of an output channel share a scale, or None for no groups."""

    def __post_init__(self) -> None:
        check_num_bits(self.num_bits)
        check_choice("observer", self.observer, (*OBSERVERS, "dynamic"))
        flags = "symmetric", "narrow_range", "per_channel", "learn_range", "power_of_two"
        check_flags(**{name: getattr(self, name) for name in flags})
        size = self.group_size
        if size is not None and (type(size) is not int or size < 2):
            raise ValueError(
                f"`group_size` must be an int from 2 up, or None. Received: group_size={size!r}"
            )
        needs_stored_range = self.learn_range or self.per_channel or self.power_of_two
        if self.observer == "dynamic" and needs_stored_range:
            raise ValueError(
                "A dynamic range is found per sample at run time, so it can be neither learned "
                "nor per channel, nor a power of two. Drop `learn_range`, `per_channel` and "
                "`power_of_two`, or use observer='peak'."
            )

    def __repr__(self) -> str:
        """Leaves out the defaults, so that a list of rules stays readable."""
        own = [(f.name, getattr(self, f.name), f.default) for f in dataclasses.fields(self)[1:]]
        given = [f"{name}={value!r}" for name, value, default in own if value != default]
        return f"QuantSpec({', '.join([str(self.num_bits), *given])})"


@dataclasses.dataclass(frozen=True)
class Role:
    """What a tensor is for, where that lets each target choose the format that suits it best.

    - `"cell"`: a gate, sum or product in a recurrent cell.
    - `"state"`: a sum or product in which a cell accumulates its state.
    - `"probabilities"`: attention's probabilities, and the product that reads them.
    - `"second_factor"`: the second operand of a product of two activations.
    """

    kind: Literal["cell", "state", "probabilities", "second_factor"]
    keys: int | None = 0
    """In attention, the number of keys, or None if that size is not fixed."""
    room: float = 1.0
    """The factor by which a state's grid is wider than its observed range.

    A state may keep growing for as long as its stream lasts, so it needs this margin.
    """
    reach: float = 0.0
    """The magnitude at which `room` stops widening the grid.

    A wider grid would have quantization steps too coarse to accumulate in. The grid is always at
    least twice as wide as the observed range.
    """


@dataclasses.dataclass(frozen=True)
class RoleSpec(QuantSpec):
    """A spec whose format the target may change. `Target.element_for` says how."""

    role: Role | None = None


def with_role(spec: QuantSpec, role: Role) -> RoleSpec:
    return dataclasses.replace(RoleSpec(**vars(spec)), role=role)


def role_of(spec: QuantSpec | None) -> Role | None:
    return spec.role if isinstance(spec, RoleSpec) else None


def spec_from_config(config: dict[str, Any]) -> QuantSpec:
    """Rebuilds a spec from the result of `dataclasses.asdict`."""
    if "role" in config:
        return with_role(RoleSpec(**config), Role(**config["role"]))
    return QuantSpec(**config)


def spec_format(spec: QuantSpec, channel_axis: int | None = -1) -> Format:
    """Returns the format that `spec` asks for, for a tensor with channels on `channel_axis`."""
    flags = {name: getattr(spec, name) for name in ("symmetric", "narrow_range", "power_of_two")}
    element = IntType.of_width(spec.num_bits, **flags)
    axis = channel_axis if spec.per_channel or spec.group_size else None
    return Format(element, axis, spec.group_size)


def can_read(wanted: Format, given: Format) -> bool:
    """Whether a layer with activations in the format `wanted` can read a tensor in `given`."""
    ours, theirs = wanted.element, given.element
    return (
        (wanted.per_channel or not given.per_channel)
        and theirs.num_bits <= ours.num_bits
        and (theirs.num_bits > 8) == (ours.num_bits > 8)
        and (theirs.symmetric or not ours.symmetric)
        and (theirs.power_of_two or not ours.power_of_two)
    )


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The formats of a layer's weights and activations.

    Wherever a scheme is expected, one of these names will do:

    - `"int8"`: 8-bit weights and activations.
    - `"int8-per-tensor"`: as `"int8"`, with one scale for each weight tensor.
    - `"int8-symmetric"`: as `"int8"`, with no zero point for activations.
    - `"w4a8"`, `"w4a4"`: 4-bit weights, and 8-bit or 4-bit activations. 4-bit ranges are learned.
    - `"w8a16"`: 8-bit weights, and 16-bit activations with no zero point.
    - `"weights-int8"`, `"weights-int4"`: 8-bit or 4-bit weights, and float activations.
    - `"dynamic-int8"`: 8-bit weights, and 8-bit activations whose range is found at run time.
    - `"weights-int4-g32"`, `"dynamic-int4-g32"`: 4-bit weights with a learned range for each 32,
      and float or dynamic activations.

    In the named schemes, weights are symmetric, and by default have one scale per output channel.

    Args:
        weights: The format of the weights, or `None` to leave them in float.
        activations: The format of the activations, or `None` to leave them in float.

    Raises:
        TypeError: If an argument is neither a `QuantSpec` nor `None`.
        ValueError: If `activations` has a `group_size`.

    Examples:
        >>> weights = QuantSpec(3, symmetric=True, per_channel=True, learn_range=True)
        >>> w3a8 = Scheme(weights=weights, activations=QuantSpec(8))
    """

    weights: QuantSpec | None = None
    """The format of the weights, or None if they stay in float."""
    activations: QuantSpec | None = None
    """The format of the activations, or None if they stay in float."""

    def __post_init__(self) -> None:
        for name, spec in (("weights", self.weights), ("activations", self.activations)):
            if not isinstance(spec, QuantSpec | None):
                raise TypeError(f"`{name}` must be a QuantSpec or None. Received: {name}={spec!r}")
        if self.activations and self.activations.group_size:
            raise ValueError("Only weights have groups. Drop `group_size` from the activations.")


def stored_activations(scheme: Scheme) -> QuantSpec | None:
    """Returns the spec of the tensors between layers, or None if they are float.

    Under a dynamic scheme they are float.
    """
    spec = scheme.activations
    return None if spec is None or spec.observer == "dynamic" else spec


def widened(spec: QuantSpec) -> QuantSpec:
    """Returns the 16-bit activation spec that corresponds to an 8-bit one."""
    return QuantSpec(16, True, observer=spec.observer, power_of_two=spec.power_of_two)


FLOAT = Scheme()
_INT8_WEIGHTS = QuantSpec(8, symmetric=True, narrow_range=True, per_channel=True)
_INT4_WEIGHTS = dataclasses.replace(_INT8_WEIGHTS, num_bits=4, learn_range=True)

_GROUPED_WEIGHTS = QuantSpec(4, symmetric=True, per_channel=True, learn_range=True, group_size=32)
_DYNAMIC = QuantSpec(8, observer="dynamic")

NAMED_SCHEMES = {
    "int8": Scheme(_INT8_WEIGHTS, QuantSpec(8)),
    "int8-symmetric": Scheme(_INT8_WEIGHTS, QuantSpec(8, symmetric=True)),
    "int8-per-tensor": Scheme(dataclasses.replace(_INT8_WEIGHTS, per_channel=False), QuantSpec(8)),
    "w4a8": Scheme(_INT4_WEIGHTS, QuantSpec(8)),
    "w8a16": Scheme(_INT8_WEIGHTS, QuantSpec(16, symmetric=True)),
    "w4a4": Scheme(_INT4_WEIGHTS, QuantSpec(4, learn_range=True)),
    "weights-int8": Scheme(_INT8_WEIGHTS),
    "weights-int4": Scheme(_INT4_WEIGHTS),
    "dynamic-int8": Scheme(_INT8_WEIGHTS, _DYNAMIC),
    "weights-int4-g32": Scheme(_GROUPED_WEIGHTS),
    "dynamic-int4-g32": Scheme(_GROUPED_WEIGHTS, _DYNAMIC),
}


def without_groups(spec: QuantSpec) -> QuantSpec:
    """Returns the spec for weights other than kernels, given the spec of the kernels."""
    return _INT8_WEIGHTS if spec.group_size else spec


def get_scheme(scheme: Scheme | str | None) -> Scheme:
    if scheme is None:
        return FLOAT
    if isinstance(scheme, Scheme):
        return scheme
    if not isinstance(scheme, str):
        raise TypeError(
            "`scheme` must be a name such as 'int8', or a Scheme(weights, activations). "
            f"Received: scheme={scheme!r}"
        )
    check_choice("scheme", scheme, NAMED_SCHEMES)
    return NAMED_SCHEMES[scheme]


def scheme_from_config(config: dict[str, Any]) -> Scheme:
    """Rebuilds a scheme from the result of `dataclasses.asdict`."""
    return Scheme(**{part: spec and spec_from_config(spec) for part, spec in config.items()})


@dataclasses.dataclass(frozen=True)
class Rule:
    """Gives some layers a different scheme. The first rule that matches a layer wins.

    A rule that matches a nested model or a composite layer covers everything inside it. Batch norm
    and ReLU follow the layer that they are fused into, unless a rule matches them directly.

    A layer's path joins the names from the top of the model down, as in
    `"encoder/attention/query"`. The built-in activation of a layer named `"head"` has the path
    `"head/activation"`. The model's name, with no wildcard, matches the whole model, unless a layer
    has that name too.

    Args:
        match: A glob on the layer's name or path, such as `"encoder/*/query"`, or a layer class.
        scheme: A `Scheme` or its name, or `None` to keep the layers in float.

    Raises:
        TypeError: If `match` or `scheme` has none of these types.
        ValueError: If no scheme has the given name.

    Examples:
        >>> rules = [Rule("stem*", "int8"), Rule(keras.layers.LSTM, None)]
    """

    match: str | type
    """A glob on a layer's name or path, or a layer class."""
    scheme: Scheme | str | None
    """The scheme of the matching layers or its name, or None to keep them in float."""

    def __post_init__(self) -> None:
        is_class = isinstance(self.match, type) and issubclass(self.match, keras.Operation)
        if not (is_class or isinstance(self.match, str)):
            raise TypeError(
                "`match` must be a glob such as 'block1/*', or a layer class such as "
                f"keras.layers.Dense. Received: match={self.match!r}"
            )
        get_scheme(self.scheme)
