"""Readers of dataset formats, results files and box files. `base.DatasetFormat` adds a format."""
