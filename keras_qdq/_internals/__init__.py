"""The only place that touches private Keras and TensorFlow API."""
