"""Captures a Keras model as a graph.

The model runs once under a hook, in a TensorFlow graph that is thrown away afterwards. A layer call
that has an integer form records its nodes directly. The remaining TensorFlow ops are imported
through a table, and a converter translates any ops that the table lacks.
"""
