"""Observing one range across the replicas of a `tf.distribute` strategy."""

from collections.abc import Callable

import keras
import tensorflow as tf

from keras_qdq.ops import _layer_ops as ops


def are_several() -> bool:
    context = tf.distribute.get_replica_context()
    return context is not None and context.num_replicas_in_sync > 1


def observe_together(
    bounds: keras.Variable,
    observed: tf.Tensor,
    observe: tf.Tensor,
    take_in: Callable[[tf.Tensor], tf.Tensor],
) -> tf.Tensor:
    """Gives `take_in` what all replicas observed, and returns the bounds for this batch.

    Nothing is sent while `observe` is 0. A replica with no data observes (0, 0), which is neutral.
    """
    context = tf.distribute.get_replica_context()
    # Strategies reduce by sum only, so each replica writes into a row of its own.
    row = tf.one_hot(context.replica_id_in_sync_group, context.num_replicas_in_sync)
    rows = tf.tensordot(row, observed, axes=0)

    def merge(strategy: tf.distribute.Strategy, rows: tf.Tensor, observe: tf.Tensor) -> tf.Tensor:
        def gather() -> tf.Tensor:
            return ops.widest(strategy.reduce("SUM", rows, axis=None))

        observe = strategy.experimental_local_results(observe)[0]
        old = tf.identity(tf.convert_to_tensor(bounds))
        new = take_in(tf.cond(observe > 0, gather, lambda: tf.zeros(bounds.shape)))
        return tf.where(ops.is_blank(old), new, old)

    return context.merge_call(merge, args=(rows, observe))
