"""Quantization-aware training on several devices: all GPUs, or else two logical CPUs."""

import keras
import tensorflow as tf
from sklearn.datasets import load_digits

import keras_qdq as qdq

if tf.config.list_physical_devices("GPU"):
    strategy = tf.distribute.MirroredStrategy()
else:
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

digits = load_digits()
x, y = (digits.data / 16).astype("float32"), digits.target

# The quantized model has variables of its own, so it is made inside the scope too.
with strategy.scope():
    layers = [keras.Input((64,)), keras.layers.Dense(32, "relu"), keras.layers.Dense(10, "softmax")]
    q = qdq.quantize_model(keras.Sequential(layers))
    q.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])

# Until they are frozen, the replicas exchange two numbers per range and step.
schedule = [qdq.callbacks.FreezeRanges(after_epochs=2)]
history = q.fit(x, y, batch_size=64, epochs=4, verbose=0, callbacks=schedule).history
print(f"{strategy.num_replicas_in_sync} replicas, training accuracy {history['accuracy'][-1]:.2%}")
print(qdq.export(q, "digits.tflite", verify=x))
