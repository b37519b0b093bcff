import gc

import keras
import pytest

from keras_qdq._export import speed


@pytest.fixture(autouse=True)
def seeded():
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def without_float_twin(request, monkeypatch):
    """`verify` converts the float model too, in order to time it. Few tests need wait for that."""
    if not request.node.get_closest_marker("times_float"):
        monkeypatch.setattr(speed, "_MOST_WEIGHTS_IN_FLOAT", -1)


@pytest.fixture(autouse=True)
def with_short_collections():
    """TensorFlow keeps millions of objects alive, which each full collection would walk again."""
    gc.set_threshold(50_000)
    yield
    gc.collect()
    gc.freeze()
