"""Measuring what rounding does to a model, and saying so when it ruins one."""
