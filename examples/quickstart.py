"""From a float model to a verified int8 file, on scikit-learn's handwritten digits."""

import tempfile
from pathlib import Path

import keras
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_qdq as qdq

keras.utils.set_random_seed(0)
digits = load_digits()
images = (digits.images[..., None] / 16).astype("float32")
x_train, x_test, y_train, y_test = train_test_split(images, digits.target, random_state=0)
LOSS = "sparse_categorical_crossentropy"

# 1. Train in float, as usual.
model = keras.Sequential(
    [
        keras.Input((8, 8, 1), name="image"),
        layers.Conv2D(32, 3, padding="same", use_bias=False),
        layers.BatchNormalization(momentum=0.9),
        layers.ReLU(),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(64, activation="relu"),
        layers.Dense(10, activation="softmax", name="digit"),
    ]
)
model.compile(optimizer="adam", loss=LOSS, metrics=["accuracy"])
model.fit(x_train, y_train, epochs=10, verbose=0)

# 2. Quantize, and fine-tune. The ranges settle for one epoch, and then the weights adapt to them.
q = qdq.quantize_model(model, target="litert")
q.compile(optimizer=keras.optimizers.Adam(1e-4), loss=LOSS, metrics=["accuracy"])
q.fit(x_train, y_train, epochs=3, verbose=0, callbacks=[qdq.callbacks.FreezeRanges(after_epochs=1)])

# 3. Export, and check the file against the model.
report = qdq.export(q, "digits.tflite", verify=x_test)

# 4. Run the file as an application would: integers in, integers out.
classify = Interpreter("digits.tflite").get_signature_runner()
scale, zero_point = classify.get_input_details()["image"]["quantization"]
pixels = np.clip(np.rint(x_test / scale) + zero_point, -128, 127).astype("int8")
answers = classify(image=pixels)["digit"].argmax(-1)

with tempfile.TemporaryDirectory() as folder:
    all_float = qdq.quantize_model(model, qdq.Scheme(weights=None, activations=None))
    float_size = qdq.export(all_float, Path(folder, "float.tflite")).size_bytes

print(f"\nkernels: {qdq.build_info()}")
print(f"float accuracy:          {model.evaluate(x_test, y_test, verbose=0)[1]:.2%}")
print(f"QAT accuracy:            {q.evaluate(x_test, y_test, verbose=0)[1]:.2%}")
print(f"on-interpreter accuracy: {np.mean(answers == y_test):.2%}")
print(f"file size:               {float_size:,} bytes in float, {report.size_bytes:,} in int8")
print(report)
