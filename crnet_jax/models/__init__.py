"""A backbone and a head as one Flax network, with its variables and its cost."""
