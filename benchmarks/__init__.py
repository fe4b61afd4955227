"""Benchmarks on the available device. Run `python -m benchmarks --help`."""
