"""A model as one time step, with all that it remembers among its inputs and outputs."""
