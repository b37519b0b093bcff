"""Capture a model as a graph, lower that for a target, write it, and verify the file."""
