"""Turns a model into one time step, whose states are extra inputs and outputs."""
