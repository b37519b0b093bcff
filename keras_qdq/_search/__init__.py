"""Choosing a scheme for each layer, under a budget of error or size."""
