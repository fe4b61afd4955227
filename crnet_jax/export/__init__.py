"""Export of a model to one file that maps an image to poses without this package."""
