"""The intermediate graph that export builds from a Keras model. It needs only NumPy."""

from keras_qdq._graph.builder import Builder
from keras_qdq._graph.graph import Graph, Node, Origin, Type, Value, constant, graph_input
from keras_qdq._graph.ops import ELEMENTWISE, OPS, Kind, ops_of
from keras_qdq._graph.rewriting import Rules, rewrite, rule
