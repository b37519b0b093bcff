"""Every way of saving carries the ranges, the flags and the schedule's position."""

import os
import signal
import subprocess
import sys

import checks
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import keras_qdq as qdq

X = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
Y = X[:, :2] * 3


def compiled(scheme="w4a8"):
    keras.utils.set_random_seed(0)
    layers = [keras.Input((4,)), L.Dense(6), L.BatchNormalization(), L.ReLU(), L.Dense(2)]
    q = qdq.quantize_model(keras.Sequential(layers), scheme)
    q.compile(optimizer=keras.optimizers.Adam(0.01), loss="mse")
    return q


def fit(q, start=0, stop=6, callbacks=()):
    """Two steps an epoch: rounding from step 5, frozen ranges from 8, statistics from 10."""
    schedule = [
        qdq.callbacks.EnableQuantization(after_steps=5),
        qdq.callbacks.FreezeRanges(after_steps=8),
        qdq.callbacks.FreezeBatchNorm(after_epochs=5),
    ]
    options = {"initial_epoch": start, "epochs": stop, "shuffle": False, "verbose": 0}
    q.fit(X, Y, batch_size=16, callbacks=[*schedule, *callbacks], **options)
    return q


@pytest.fixture(scope="module")
def uninterrupted():
    return fit(compiled()).get_weights()


def through_keras_file(folder):
    fit(compiled(), stop=3, callbacks=[keras.callbacks.ModelCheckpoint(folder / "m.keras")])
    return keras.saving.load_model(folder / "m.keras", safe_mode=True)


def through_weights_file(folder):
    fit(compiled(), stop=3).save_weights(folder / "m.weights.h5")
    q = compiled()
    q.optimizer.build(q.trainable_variables)
    q.load_weights(folder / "m.weights.h5")
    return q


def through_checkpoint(folder):
    q = fit(compiled(), stop=3)
    path = tf.train.Checkpoint(model=q, optimizer=q.optimizer).save(folder / "checkpoint")
    q = compiled()
    q.optimizer.build(q.trainable_variables)
    tf.train.Checkpoint(model=q, optimizer=q.optimizer).restore(
        path
    ).assert_existing_objects_matched()
    return q


@pytest.mark.slow
@pytest.mark.parametrize("restore", [through_keras_file, through_weights_file, through_checkpoint])
def test_a_resumed_run_equals_an_uninterrupted_one(restore, uninterrupted, tmp_path):
    checks.assert_same_bits(fit(restore(tmp_path), start=3).get_weights(), uninterrupted)


@pytest.mark.slow
def test_a_killed_process_resumes_to_the_same_weights(uninterrupted, tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(checks.TESTS)}
    command = [sys.executable, __file__, str(tmp_path)]
    assert subprocess.run(command, env=environment).returncode == -signal.SIGKILL
    q = fit(compiled(), callbacks=[keras.callbacks.BackupAndRestore(tmp_path)])
    assert len(q.history.epoch) == 3
    checks.assert_same_bits(q.get_weights(), uninterrupted)


def test_early_stopping_restores_the_ranges_with_the_weights():
    q, snapshots = compiled("int8"), []

    def snapshot(epoch, logs):
        logs["score"] = abs(epoch - 1)
        snapshots.append(q.get_weights())

    stopping = keras.callbacks.EarlyStopping(
        "score", mode="min", patience=2, restore_best_weights=True
    )
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=snapshot), stopping]
    q.fit(X, Y, epochs=9, verbose=0, callbacks=callbacks)
    assert len(snapshots) == 4
    checks.assert_same_bits(q.get_weights(), snapshots[1])


@pytest.mark.slow
def test_a_new_process_needs_only_the_import(tmp_path):
    q = fit(compiled())
    q.save(tmp_path / "m.keras")
    np.save(tmp_path / "x.npy", X)
    code = """
        import keras, keras_qdq, numpy as np
        q = keras.saving.load_model("m.keras")
        assert q.layers[1].frozen
        np.save("y.npy", q.predict(np.load("x.npy"), verbose=0))
    """
    checks.run_python(code, cwd=tmp_path)
    checks.assert_same_bits(np.load(tmp_path / "y.npy"), q.predict(X, verbose=0))


if __name__ == "__main__":

    def die(epoch, logs):
        if epoch == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    killer = keras.callbacks.LambdaCallback(on_epoch_begin=die)
    fit(compiled(), callbacks=[keras.callbacks.BackupAndRestore(sys.argv[1]), killer])
