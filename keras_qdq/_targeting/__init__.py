"""Gives a model a target, and rejects up front a model that the target can't run."""
