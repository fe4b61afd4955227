"""Recipes and the `crnet` command, which wire the library to the input pipeline."""
