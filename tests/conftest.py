import gc
from unittest import mock

import graph_invariants
import keras
import pytest
from tensorflow.python.util import tf_stack

from keras_qdq._export import speed
from keras_qdq._graph.graph import Graph


@pytest.fixture(autouse=True)
def seeded():
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(0)


@pytest.fixture(autouse=True)
def without_float_twin(request, monkeypatch):
    """`verify` writes the float model too, in order to time it. Few tests need wait for that."""
    if not request.node.get_closest_marker("times_float"):
        monkeypatch.setattr(speed, "_in_float", mock.Mock(side_effect=NotImplementedError))


@pytest.fixture(autouse=True)
def with_short_collections():
    """TensorFlow keeps millions of objects alive, which each full collection would walk again."""
    gc.set_threshold(50_000)
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def without_stacks_of_ops(monkeypatch):
    """TensorFlow records Python's stack with each op that it traces, and pytest's stack is deep."""
    stack = tf_stack.extract_stack()
    monkeypatch.setattr(tf_stack, "extract_stack", lambda stacklevel=1: stack)


@pytest.fixture(autouse=True)
def with_checked_graphs(monkeypatch):
    """Each pass makes a new graph, so this checks the invariants after every pass."""

    def make_and_check(graph, *args, make=Graph.__init__):
        make(graph, *args)
        graph_invariants.check(graph)

    monkeypatch.setattr(Graph, "__init__", make_and_check)
