"""A network's loss on a batch."""

from dataclasses import dataclass
from typing import Any

import jax

from crnet_jax.models.interface import Metrics, Variables, normalize_images
from crnet_jax.models.network import PoseNetwork
from crnet_jax.training.sample import Sample


@dataclass(frozen=True)
class NetworkLoss:
    """A `LossFunction`: the forward pass in training mode, then `PoseMethod.compute_loss`."""

    network: PoseNetwork
    loss_config: Any

    def __call__(
        self, variables: Variables, batch: Sample, rng: jax.Array
    ) -> tuple[Metrics, Variables]:
        """Return the metrics of `batch`, and the updated `batch_stats`, which may be empty."""
        method = self.network.method
        images = normalize_images(batch.image, method.config.preprocessing)
        # `make_rng` falls back to the `params` stream for any other name, such as `drop_path`.
        params_rng, dropout_rng = jax.random.split(rng)
        outputs, updated = self.network.apply(
            variables,
            images,
            train=True,
            mutable=["batch_stats"],
            rngs={"params": params_rng, "dropout": dropout_rng},
        )
        metrics = method.compute_loss(outputs, batch.targets, self.loss_config)
        return metrics, updated.get("batch_stats", {})
