import gzip
import itertools
from pathlib import Path

import checks
import keras
import numpy as np
import pytest
import tensorflow as tf
import zoo

import keras_qdq as qdq

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
EXAMPLES = checks.TESTS.parent / "examples"
pytestmark = pytest.mark.slow


def fashion_mnist(prefix):
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION_MNIST / f"{prefix}-{name}").read_bytes()), np.uint8)
        for name in ("images-idx3-ubyte.gz", "labels-idx1-ubyte.gz")
    )
    return images[16:].reshape(-1, 28, 28, 1) / np.float32(255), labels[8:]


@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs the package dataset-fashion-mnist")
def test_the_file_gives_the_trained_answers_on_fashion_mnist(tmp_path):
    train, (images, labels) = fashion_mnist("train"), fashion_mnist("t10k")

    def fit(model, rate, epochs=1, **options):
        schedule = keras.optimizers.schedules.CosineDecay(rate, 469 * epochs)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(schedule), loss)
        model.fit(*train, batch_size=128, epochs=epochs, verbose=0, **options)
        return np.mean(model.predict(images, 500, verbose=0).argmax(-1) == labels)

    # Steps are counted on the logits. A softmax would turn one of theirs into several of its own.
    model = zoo.convnet((28, 28, 1), activation=None)
    float_accuracy = fit(model, 1e-2, epochs=3)
    q = qdq.quantize_model(model)
    accuracy = fit(q, 1e-4, callbacks=[qdq.callbacks.FreezeRanges(after_steps=200)])
    report = qdq.export(q, tmp_path / "model.tflite", verify=images)
    print(float_accuracy, accuracy, report)
    assert float_accuracy > 0.85 and accuracy >= float_accuracy - 0.003
    assert report.float_ops == [] and report.top1_agreement >= 0.999
    assert report.max_error_steps <= 1 and report.mismatch_fraction <= 0.01


def test_verify_needs_no_more_memory_for_ten_times_the_data(tmp_path):
    code = """
        import sys
        sys.path[:0] = sys.argv[1:]
        import checks, numpy as np, keras_qdq as qdq, zoo
        rng = np.random.default_rng(0)
        batches = lambda count: (rng.random((100, 28, 28, 1), "float32") for _ in range(count))
        q = checks.quantized(zoo.convnet((28, 28, 1)), batches(1))
        for count in (100, 1000):
            qdq.export(q, "model.tflite", verify=batches(count))
            print(checks.peak_memory())
    """
    before, after = map(float, checks.run_python(code, checks.TESTS, cwd=tmp_path).split())
    print(f"peak memory: {before:.1f} MiB, then {after:.1f} MiB")
    assert after - before < 20  # The data alone is 300 MiB.


@pytest.mark.parametrize(
    ("name", "line"),
    [("quickstart", "all outputs have the same bits"), ("distributed", "2 replicas")],
)
def test_the_example_runs(name, line, tmp_path):
    code = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    output = checks.run_python(code, EXAMPLES / f"{name}.py", cwd=tmp_path)
    assert line in output and "float ops:       none" in output


def test_the_keyword_spotter_runs_on_tones(tmp_path):
    rng, time = np.random.default_rng(0), np.arange(3000) / 8000
    for digit, number in itertools.product(range(10), range(4, 12)):
        sound = np.sin(2 * np.pi * 300 * (digit + 1) * time) + rng.normal(0, 0.1, time.shape)
        content = tf.audio.encode_wav(np.float32(sound[:, None] / 2), 8000).numpy()
        (tmp_path / f"{digit}_tone_{number}.wav").write_bytes(content)
    code = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    output = checks.run_python(code, EXAMPLES / "keyword_spotter.py", tmp_path, cwd=tmp_path)
    assert "streamed accuracy: 100.00%" in output and "all outputs have the same bits" in output
