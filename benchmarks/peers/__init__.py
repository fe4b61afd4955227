"""The PyTorch implementations that crnet-jax is compared with. They run in worker processes."""
