"""The training loop. It takes batches and a loss function, and does not depend on datasets."""
