"""The wrapper for a layer that could not be expanded into basic layers.

The dense layers, convolutions and embedding tables inside such a layer are still rounded.
"""

import contextvars
import functools
import inspect
from typing import Any, NamedTuple

import keras

from keras_qdq._catalog.registry import Usage, row_of
from keras_qdq._graph.graph import Shape
from keras_qdq._internals import keras_api
from keras_qdq._saving import serializable
from keras_qdq._schemes import Scheme, scheme_from_config, stored_activations
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._links import Link
from keras_qdq.layers._plan import Placement, Plan, plan_from_config
from keras_qdq.layers._quantized import Quantized

_running: contextvars.ContextVar[Quantized | None] = contextvars.ContextVar("inner", default=None)


class Inner(NamedTuple):
    """A layer inside a block, which is quantized in place."""

    part: int
    """The layer's index among the block's layers, as in `WeightPlan.part`."""
    path: str
    scheme: Scheme
    plan: Plan | None = None
    is_also_read: bool = False
    """Whether the block's code also reads the layer's weights, and so gets them in float."""


@serializable
class QuantizedBlock(Quantized):
    """Runs a block's code in float, and sends each call of an inner layer through a wrapper.

    The block keeps its layers, so its code can still read their attributes.
    """

    def __init__(self, layer: keras.Layer, scheme: Scheme, inner: Any, **kwargs: Any) -> None:
        super().__init__(layer, scheme, **kwargs)
        keras_api.set_untracked(self, inner=tuple(inner), inner_wrappers=[])

    def float_reason(self) -> str:
        names = [inner.path.removeprefix(f"{self.source_path()}/") for inner in self.inner]
        read = [name for name, inner in zip(names, self.inner, strict=True) if inner.is_also_read]
        reason = (
            f"{self.placement.float_reason}. Inside it, these are quantized: {', '.join(names)}"
        )
        return reason + f". Its code also reads the float weights of {', '.join(read)}" * bool(read)

    def build_for_outputs(self, shapes: list[Any]) -> None:
        super().build_for_outputs(shapes)
        parts = keras_api.with_sublayers(self.layer)
        for number, inner in enumerate(self.inner):
            self._redirect(parts[inner.part], inner, f"inner_{number}")

    def _redirect(self, layer: keras.Layer, inner: Inner, name: str) -> None:
        row = inner.plan.row if inner.plan else row_of(layer)
        options = {"target_name": self.target_name, "trainable": self.trainable}
        entry, link = None, Link()
        shape: Shape = (None, None)
        if row and row.view:
            view = row.view(layer)
            shape = (None, view.count_channels(view.kernel(), shape))
            if spec := stored_activations(inner.scheme):
                entry = FakeQuant.from_spec(spec, name=f"{self.name}_{name}_quantizer", **options)
                link = Link.behind(entry, row, Usage(layer, [shape]))
                setattr(self, f"{name}_quantizer", entry)
        wrapper = Quantized(
            layer,
            inner.scheme,
            placement=Placement(path=inner.path),
            plan=inner.plan,
            links=[link],
            name=f"{self.name}_{name}",
            target_name=self.target_name,
        )
        wrapper.build_with([shape])
        wrapper.activity_regularizer = None  # The layer still applies its regularizer.
        setattr(self, name, wrapper)
        self.inner_wrappers.append(wrapper)
        keras_api.set_untracked(layer, call=functools.partial(_through, wrapper, entry))

    def get_config(self) -> dict[str, Any]:
        configs = [wrapper.get_config() for wrapper in self.inner_wrappers]
        pairs = zip(self.inner, configs, strict=True)
        inner = [own._asdict() | {"scheme": c["scheme"], "plan": c["plan"]} for own, c in pairs]
        return {**super().get_config(), "inner": inner}

    @classmethod
    def arguments_from_config(cls, config: dict[str, Any], version: int) -> dict[str, Any]:
        inner = []
        for own in config["inner"]:
            scheme, plan = scheme_from_config(own["scheme"]), plan_from_config(own["plan"])
            inner.append(Inner(**own | {"scheme": scheme, "plan": plan}))
        return super().arguments_from_config(config, version) | {"inner": inner}


def _through(wrapper: Quantized, entry: FakeQuant | None, /, *args: Any, **kwargs: Any) -> Any:
    """Replaces an inner layer's `call`, and sends the call through `entry` and `wrapper`.

    The wrapper of an embedding table calls the layer in turn, which then runs its original `call`.
    """
    layer = wrapper.layer
    if _running.get() is wrapper:
        return type(layer).call(layer, *args, **kwargs)
    if not args:
        _, first, *_ = inspect.signature(type(layer).call).parameters
        args = (kwargs.pop(first),)
    token = _running.set(wrapper)
    try:
        return wrapper(args[0] if entry is None else entry(args[0]), *args[1:], **kwargs)
    finally:
        _running.reset(token)
