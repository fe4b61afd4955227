"""Files, images and model directories."""
