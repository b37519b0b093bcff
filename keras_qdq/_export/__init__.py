"""Captures a model as a graph, lowers it for a target, writes the file, and verifies it."""
