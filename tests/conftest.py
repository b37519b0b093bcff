import keras
import pytest


@pytest.fixture(autouse=True)
def seeded():
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)
