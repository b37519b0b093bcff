"""`predict` and `evaluate` round the weights once, and never use stale ones."""

import concurrent.futures

import keras
import numpy as np
import pytest
from checks import assert_same_bits, normal, quantized
from keras import layers as L

import keras_qdq as qdq
from keras_qdq._model import inference

IDS = np.random.default_rng(0).integers(0, 20, (12, 5), "int32")
Y = normal(12, 3)


def network(scheme="int8", target=None, **options):
    ids, shared = keras.Input((5,), dtype="int32"), L.Dense(8)
    x = L.ReLU()(L.BatchNormalization()(L.Conv1D(8, 2)(L.Embedding(20, 8)(ids))))
    model = keras.Model(ids, L.Dense(3, name="head")(L.Flatten()(shared(shared(x)))))
    q = quantized(model, IDS, scheme, target=target)
    q.compile(keras.optimizers.SGD(0.1), "mse", **{"jit_compile": False, **options})
    return q


def by_batches(q):
    return np.concatenate([q.predict_on_batch(batch) for batch in np.split(IDS, 3)])


def double_head(q):
    kernel = q.get_layer("head").layer.kernel
    kernel.assign(kernel * 2)


@pytest.mark.parametrize(
    ("scheme", "target", "options"),
    [
        ("int8", None, {}),
        ("w4a8", "litert", {}),
        ("dynamic-int4-g32", None, {}),
        ("int8", None, {"steps_per_execution": 2}),
        ("int8", None, {"jit_compile": True}),
        ("int8", None, {"run_eagerly": True}),
    ],
)
@pytest.mark.slow
def test_each_run_follows_the_weights_and_the_switches(scheme, target, options):
    q = network(scheme, target, **options)
    changes = [lambda: None, lambda: double_head(q), lambda: qdq.set_quantization(q, False)]
    for change in changes:
        change()
        y = q.predict(IDS, 4, verbose=0)
        np.testing.assert_allclose(y, by_batches(q), atol=1e-6)
        assert q.evaluate(IDS, Y, 4, verbose=0) == pytest.approx(np.mean((y - Y) ** 2), 1e-5)


def test_a_run_rounds_no_weight_for_its_batches(monkeypatch):
    q, read, results = network(), inference._weights_of_run, []
    monkeypatch.setattr(inference, "_weights_of_run", lambda: results.append(read()) or results[-1])
    before = q.predict(IDS, 4, verbose=0)
    assert len(results) >= 3 and all(result is results[0] for result in results)

    def read_and_spoil():
        weights = read()
        double_head(q)
        return weights

    q.predict_function = None
    monkeypatch.setattr(inference, "_weights_of_run", read_and_spoil)
    assert_same_bits([q.predict(IDS, 4, verbose=0)], [before])


def test_a_callback_may_change_weights_between_batches():
    q = network("weights-int8")
    before = q.predict(IDS, 4, verbose=0)
    callback = keras.callbacks.LambdaCallback(on_predict_batch_end=lambda *_, **__: double_head(q))
    np.testing.assert_allclose(
        q.predict(IDS, 4, 0, None, [callback]), before * np.repeat([1, 2, 4], 4)[:, None], 1e-6
    )


def test_validation_sees_each_epochs_weights_and_averaged_ones():
    q = network()
    q.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), "mse", jit_compile=False)
    swap = keras.callbacks.SwapEMAWeights()
    history = q.fit(IDS, Y, 4, 2, 0, [swap], validation_data=(IDS, Y)).history["val_loss"]
    assert history[0] != history[1] == pytest.approx(np.mean((by_batches(q) - Y) ** 2), 1e-5)


def test_threads_have_runs_of_their_own():
    q = network()
    wanted = q.predict(IDS, 4, verbose=0)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: q.predict(IDS, 4, verbose=0), range(6)))
    assert_same_bits(results, [wanted] * 6)
