"""Where a layer sits in the source model, and which rule and scheme that gives it."""

import collections
import dataclasses
import fnmatch
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import keras

from keras_qdq._internals import keras_api
from keras_qdq._schemes import FLOAT, QuantSpec, Rule, Scheme, did_you_mean, get_scheme
from keras_qdq.layers._block import Inner


@dataclasses.dataclass(frozen=True)
class CallOrigin:
    path: str = ""
    """The names from the top of the model down, joined by slashes."""
    name: str = ""
    """The name proposed for the call's layer in the quantized model."""
    scheme: Scheme = FLOAT
    rule: int | None = None
    """The index of the first rule that matches the layer or a layer around it."""
    training: bool | None = None
    training_only: bool = False
    is_identity: bool = False
    float_reason: str | None = None
    loop: int | None = None
    """The id of the loop over time that the call is in."""
    widens: bool = False
    """Whether the call is part of a cell's own arithmetic, which has 16 bits."""
    reads: QuantSpec | None = None
    """The format of the call's operands, if it differs from the format of the result."""
    reads_mask: bool = False
    """Whether the rewrite added this call to apply a mask before a softmax."""
    inner: tuple[Inner, ...] = ()
    """For a layer that stays whole: the layers that are quantized inside it."""

    def with_activations(self, spec: QuantSpec, **changes: Any) -> "CallOrigin":
        scheme = dataclasses.replace(self.scheme, activations=spec)
        return dataclasses.replace(self, scheme=scheme, **changes)

    def variant(self) -> Hashable:
        """Returns a key. Calls of a shared layer need one wrapper for each distinct key."""
        return self.scheme, self.training, self.training_only, self.loop


class Rules:
    """Assigns schemes, and remembers which rules have matched."""

    def __init__(self, model: keras.Model, default: Scheme, rules: Iterable[Rule]) -> None:
        self._rules = [rules] if isinstance(rules, Rule) else list(rules)
        for rule in self._rules:
            if not isinstance(rule, Rule):
                raise TypeError(
                    "`rules` must be a list such as [Rule('head', None)]. "
                    f"Received: an entry {rule!r}"
                )
        self._model = model
        places = keras_api.walk(model) if self._rules else ()
        self._places = collections.Counter(id(layer) for names, layer in places if names)
        self._default = default
        self._unused = set(range(len(self._rules)))
        self._names_seen: set[str] = set()

    def top(self) -> CallOrigin:
        """Returns the origin of the model itself.

        A rule matches the model by its exact name, unless a layer has that name too.
        """
        name = self._model.name
        matches = [number for number, rule in enumerate(self._rules) if rule.match == name]
        if not matches or any(layer.name == name for layer in keras_api.sublayers(self._model)):
            return CallOrigin(name=name, scheme=self._default)
        self._unused -= set(matches)
        scheme = get_scheme(self._rules[matches[0]].scheme)
        return CallOrigin(name=name, scheme=scheme, rule=matches[0])

    def enter(self, parent: CallOrigin, operation: keras.Operation, name: str) -> CallOrigin:
        path = f"{parent.path}/{name}" if parent.path else name
        names = {name, path, f"{self._model.name}/{path}"}
        if self._places[id(operation)] < 2:  # Keras's path tells only where it was first called.
            names.add(getattr(operation, "path", None) or path)
        kind = type(operation).__name__
        self._names_seen |= {path, kind}

        def is_match(match: Any) -> bool:
            if isinstance(match, str):
                return any(fnmatch.fnmatchcase(known, match) for known in names)
            return isinstance(operation, match)

        matches = {number for number, rule in enumerate(self._rules) if is_match(rule.match)}
        self._unused -= matches
        rule = min(matches if parent.rule is None else {*matches, parent.rule}, default=None)
        scheme = self._default if rule is None else get_scheme(self._rules[rule].scheme)
        scheme = FLOAT if parent.training_only else scheme
        return dataclasses.replace(parent, path=path, name=name, scheme=scheme, rule=rule)

    def singles_out(self, parent: CallOrigin, name: str) -> bool:
        """Whether a rule that ends in `/name` gives that part of a layer a scheme of its own."""
        path = f"{parent.path}/{name}"
        self._names_seen.add(path)
        if not any(str(rule.match).endswith(f"/{name}") for rule in self._rules):
            return False
        return self.enter(parent, keras.layers.Identity(name=name), name).scheme != parent.scheme

    def inside(
        self, origin: CallOrigin, layer: keras.Operation
    ) -> Iterator[tuple[keras.Layer, CallOrigin]]:
        """Yields all layers within `layer`, each with its origin."""
        for child in keras_api.sublayers(layer, recursive=False):
            yield child, (inner := self.enter(origin, child, child.name))
            yield from self.inside(inner, child)

    def check_all_used(self) -> None:
        for number in sorted(self._unused):
            match = self._rules[number].match
            wanted = match if isinstance(match, str) else match.__name__
            raise ValueError(
                f"The rule for {wanted!r} matches no layer of model {self._model.name!r}."
                f"{did_you_mean(wanted, self._names_seen)} A glob is matched against a layer's "
                "name, and against its path, such as 'encoder/attention/query'."
            )
