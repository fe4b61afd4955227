"""Feature extractors. Each has a config module that does not import JAX, and a Flax module."""
