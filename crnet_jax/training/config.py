"""Settings of the optimizer and the training loop."""

from dataclasses import dataclass
from typing import Literal

from crnet_jax.checks import check_positive, check_range
from crnet_jax.errors import check_input


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer, and its learning rate's warm-up and decay."""

    name: Literal["adam", "rmsprop", "muon"] = "adam"
    """The optimizer. muon updates the hidden convolution kernels, and Adam all other parameters."""
    learning_rate: float = 1e-3
    """The peak learning rate. It is multiplied by sqrt(batch_size / reference_batch)."""
    reference_batch: int = 48
    """The batch size that learning_rate is given for, and the default batch size."""
    weight_decay: float = 0.0
    """Decoupled weight decay of the kernels, as in AdamW. It is multiplied by the learning rate."""
    backbone_scale: float = 1.0
    """The factor on the backbone's learning rate. 0 freezes its parameters."""
    layer_decay: float = 1.0
    """Layer-wise learning rate decay: the factor for each ViT block or CNN stage below the head."""
    clip_norm: float | None = None
    """The maximum global L2 norm of the gradient. None: no clipping."""
    decay: Literal["drops", "linear"] = "drops"
    """The learning rate decay: stepwise at each of drops, or linear to zero."""
    drops: tuple[float, ...] = (200 / 300, 260 / 300)
    """The fractions of the run at which the learning rate drops. Unused with a linear decay."""
    drop_factor: float = 0.1
    """The factor that each drop multiplies the learning rate by."""
    warmup_steps: int | None = None
    """Linear warm-up steps. None: up to 500 from a pose model or above reference_batch, else 0."""
    settle: float = 0.0
    """The final fraction of the run, which freezes the weights and averages the BN statistics."""

    def __post_init__(self) -> None:
        check_positive("optimizer.learning_rate", self.learning_rate)
        check_range("optimizer.reference_batch", self.reference_batch, 1)
        check_range("optimizer.weight_decay", self.weight_decay, 0, 1)
        check_range("optimizer.backbone_scale", self.backbone_scale, 0, 1)
        check_range("optimizer.layer_decay", self.layer_decay, 0, 1)
        if self.clip_norm is not None:
            check_positive("optimizer.clip_norm", self.clip_norm)
        check_input(
            all(0 < drop < 1 for drop in self.drops),
            f"optimizer.drops must be fractions in (0, 1), got {list(self.drops)}",
        )
        check_input(
            0 < self.drop_factor <= 1,
            f"optimizer.drop_factor must be in (0, 1], got {self.drop_factor}",
        )
        check_range("optimizer.warmup_steps", self.warmup_steps, 0)
        check_range("optimizer.settle", self.settle, 0, 0.5)


@dataclass(frozen=True)
class IntervalConfig:
    """When to log, save and validate. These may change on resume."""

    log: int = 50
    """Steps between TensorBoard points."""
    checkpoint: int = 1000
    """Steps between checkpoints."""
    minutes: float = 10.0
    """The maximum time between checkpoints, in minutes."""
    snapshot: int | None = None
    """Steps between models that are kept permanently, in snapshots/STEP."""
    validate: int = 5000
    """Steps between validations. The last step is always validated."""

    def __post_init__(self) -> None:
        for name in ("log", "checkpoint", "snapshot", "validate"):
            check_range(f"every.{name}", getattr(self, name), 1)
        check_positive("every.minutes", self.minutes)
