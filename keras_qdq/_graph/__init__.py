"""The graph that stands between a Keras model and a file. It needs only NumPy."""
