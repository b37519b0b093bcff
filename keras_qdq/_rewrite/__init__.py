"""Keras model -> flat graph of private copies -> fused groups -> quantized Keras model."""
