"""The settings of all bottom-up models, which predict every instance in a whole image."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from crnet_jax.config.model import BaseDecoderConfig, ModelConfig
from crnet_jax.errors import check_input


@dataclass(frozen=True)
class BottomUpDecoderConfig(BaseDecoderConfig):
    """Test settings of every bottom-up method."""

    threshold: float = 0.1
    """The minimum score of a detected keypoint."""
    max_people_per_tile: bool = True
    """In an image longer than 2:1, apply max_people to each tile instead of the whole image."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_input(
            0 <= self.threshold < 1, f"decoder.threshold must be in [0, 1), got {self.threshold}"
        )

    @property
    def known_instance_count(self) -> int | None:
        is_set_by_user = not self.max_people_per_tile or self.max_people == 1
        return super().known_instance_count if is_set_by_user else None

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """As in the base class. A `max_people` that a user sets applies to the whole image."""
        if "max_people" in settings:
            settings = {"max_people_per_tile": False, **settings}
        return super().with_settings(settings)


@dataclass(frozen=True, kw_only=True)
class BottomUpConfig(ModelConfig):
    """The base class of the configs of bottom-up methods."""

    system: ClassVar[str] = "bottom-up"
    requires_boxes: ClassVar[bool] = False

    decoder: BottomUpDecoderConfig

    @property
    def min_keypoint_score(self) -> float:
        """The score above which a keypoint counts as detected, in boxes and in tile merging."""
        return self.decoder.threshold
