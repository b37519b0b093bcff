"""What each runtime's integer kernels compute, to the last bit, in TensorFlow ops."""
