"""Run by test_replicas.py, since devices and clusters must be set up before TensorFlow starts."""

import json
import sys

import keras
import numpy as np
import tensorflow as tf

import keras_qdq as qdq
from keras_qdq.layers._control import layers_of

# The last batch has one sample, so one replica gets none.
X = np.random.default_rng(0).normal(size=(33, 4)).astype("float32")
Y = X[:, :2]


def quantized(scheme="int8"):
    keras.utils.set_random_seed(0)
    layers = [keras.Input((4,)), keras.layers.Dense(6, activation="relu"), keras.layers.Dense(2)]
    return qdq.quantize_model(keras.Sequential(layers), scheme)


def batches():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(16)


def ranges_by_replica(strategy, q):
    bounds = [layer.bounds.value for layer in layers_of(q, qdq.layers.FakeQuant)]
    copies = zip(*map(strategy.experimental_local_results, bounds), strict=True)
    return [[variable.numpy().tolist() for variable in replica] for replica in copies]


def fit(strategy, scheme):
    with strategy.scope():
        q = quantized(scheme)
        q.compile(optimizer=keras.optimizers.SGD(0.01), loss=keras.losses.MeanSquaredError("sum"))
    # Learned ranges follow the loss, which Keras weights by replica; so they get full batches.
    data = batches().take(2 if scheme == "w4a4" else 3)
    q.optimizer.learning_rate = 1e-3 if scheme == "w4a4" else 0.0
    q.fit(data, epochs=2, verbose=0, callbacks=[qdq.callbacks.FreezeRanges(after_epochs=1)])
    return ranges_by_replica(strategy, q)


def observe(strategy, q):
    step = tf.function(lambda x: strategy.run(lambda x: q(x, training=True), args=(x,)))

    shares = [x for x, _ in strategy.experimental_distribute_dataset(batches())]
    for x in shares:
        step(x)
    return lambda: step(shares[0])


def mirrored():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    both, one = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), tf.distribute.get_strategy()
    return {scheme: [*fit(one, scheme), *fit(both, scheme)] for scheme in ("int8", "w4a4")}


def worker(index):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        q = quantized()
    step_again = observe(strategy, q)
    shared = ranges_by_replica(strategy, q)
    qdq.freeze_ranges(q)
    if index == "0":  # Alone, this would wait for ever if a frozen range sent anything.
        step_again()
    frozen = ranges_by_replica(strategy, q)
    alone = quantized()
    observe(tf.distribute.get_strategy(), alone)
    return [*ranges_by_replica(tf.distribute.get_strategy(), alone), *shared, *frozen]


if __name__ == "__main__":
    print(json.dumps(worker(sys.argv[1]) if sys.argv[1:] else mirrored()), flush=True)
    sys.stdin.read()  # A worker that leaves early takes the cluster down.
