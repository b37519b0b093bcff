"""Giving a model a target, and refusing up front what that can't run."""
