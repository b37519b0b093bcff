"""From a Keras model to a graph.

The model runs once under a hook, in a TensorFlow graph that is thrown away afterwards. A step that
has an integer form records its own nodes. A table imports the TensorFlow ops that are left, and a
converter translates any that the table does not know.
"""
