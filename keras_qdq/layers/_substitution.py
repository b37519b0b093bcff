"""Calling any layer with other values in place of some of its weights."""

from typing import Any

import keras
import tensorflow as tf


def call_with_weights(
    layer: keras.Layer,
    substitutes: list[tuple[keras.Variable, tf.Tensor]],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Calls `layer` as usual, except that it reads each substitute in place of its variable."""
    replaced = {id(variable) for variable, _ in substitutes}
    # A stateless scope hides the scope around it, and swallows updates and losses. So all other
    # state goes in by hand, and what has changed comes out by hand.
    others = [v for v in getattr(layer, "variables", []) if id(v) not in replaced]
    before = [tf.convert_to_tensor(variable) for variable in others]
    mapping = [*substitutes, *zip(others, before, strict=True)]
    with keras.StatelessScope(mapping, collect_losses=True) as scope:
        outputs = layer(*args, **kwargs)
    for variable, old in zip(others, before, strict=True):
        if (new := scope.get_current_value(variable)) is not old:
            variable.assign(new)
    for loss in scope.losses:
        layer.add_loss(loss)
    return outputs
