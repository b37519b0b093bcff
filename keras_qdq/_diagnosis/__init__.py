"""Measures what rounding does to a model, and explains the cause when it ruins the model."""
