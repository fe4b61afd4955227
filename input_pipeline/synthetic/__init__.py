"""Synthetic datasets of stick figures."""
