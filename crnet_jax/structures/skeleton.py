"""The keypoint definition of a dataset or model: names, limbs, flip pairs and OKS sigmas."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from crnet_jax.errors import check_input

DEFAULT_SIGMA = 0.07  # approximately the mean of COCO's sigmas
MAX_KEYPOINTS = 1000

_LOWER_BODY_WORDS = {"pelvis", "hip", "knee", "ankle", "heel", "foot", "toe"}
_OPPOSITE_SIDES = {"left": "right", "right": "left"}
_SIDE_ABBREVIATIONS = {"l": "left", "r": "right"}

Limbs = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Skeleton:
    """The K keypoints of a pose and their relations. `len(skeleton)` is K.

    Raises:
        InputError: if there are no keypoints, or a field is inconsistent with `names`.
    """

    names: tuple[str, ...]
    limbs: Limbs
    """Pairs of 0-based keypoint indices, for drawing."""
    mirror: tuple[int, ...] | None
    """The index of each keypoint after a horizontal flip. None if unknown: flipping is disabled."""
    sigmas: tuple[float, ...]
    """The tolerance of each keypoint in object keypoint similarity (OKS)."""
    grouping_order: tuple[int, ...]
    """The order in which grouping assigns keypoints to instances, most reliable first."""

    def __post_init__(self) -> None:
        keypoint_count = len(self)
        indices = list(range(keypoint_count))
        check_input(keypoint_count > 0, "a skeleton needs at least one keypoint, got no names")
        check_input(
            len(self.sigmas) == keypoint_count
            and all(0 < sigma < math.inf for sigma in self.sigmas),
            f"sigmas must be {keypoint_count} positive finite values, one per keypoint, "
            f"got {list(self.sigmas)}",
        )
        for limb in self.limbs:
            check_input(
                all(index in indices for index in limb),
                f"limbs must contain keypoint indices in [0, {keypoint_count - 1}], "
                f"got {list(limb)}",
            )
        check_input(
            sorted(self.grouping_order) == indices,
            f"grouping_order must be a permutation of the {keypoint_count} keypoint indices, "
            f"got {list(self.grouping_order)}",
        )
        if (mirror := self.mirror) is not None:
            check_input(
                sorted(mirror) == indices and [mirror[index] for index in mirror] == indices,
                f"the flip indices (mirror) must be a permutation of the {keypoint_count} keypoint "
                f"indices that is its own inverse, got {list(mirror)}",
            )

    def __len__(self) -> int:
        return len(self.names)

    def has_same_keypoints(self, names: Sequence[str]) -> bool:
        """Return whether `names` match in order, ignoring style: `L_Eye` matches `left_eye`."""
        return [_split_name(name) for name in self.names] == [_split_name(name) for name in names]

    @property
    def lower_body(self) -> tuple[bool, ...]:
        """For each keypoint, whether its name denotes a part at or below the hips."""
        return tuple(not _LOWER_BODY_WORDS.isdisjoint(_split_name(name)) for name in self.names)

    @property
    def left_side(self) -> tuple[bool, ...]:
        """For each keypoint, whether its name denotes the left side."""
        return tuple("left" in _split_name(name) for name in self.names)

    @property
    def is_unnamed(self) -> bool:
        """Whether the names are the placeholders from `create_numbered_names`."""
        return self.names == create_numbered_names(len(self))

    @property
    def has_default_sigmas(self) -> bool:
        """Whether every sigma is `DEFAULT_SIGMA`."""
        return set(self.sigmas) == {DEFAULT_SIGMA}

    def with_sigmas(self, sigmas: Sequence[float] | None) -> Skeleton:
        """Return a copy with other OKS sigmas.

        Args:
            sigmas: K values, or one value for all keypoints. If None or empty, nothing changes.

        Raises:
            InputError: if `sigmas` has another length, or a value is not positive and finite.
        """
        if not sigmas:
            return self
        if len(sigmas) == 1:
            return replace(self, sigmas=tuple(sigmas) * len(self))
        return replace(self, sigmas=tuple(sigmas))


def create_numbered_names(keypoint_count: int) -> tuple[str, ...]:
    """Return the placeholder names "1", "2", ... for a dataset without keypoint names."""
    return tuple(str(number) for number in range(1, keypoint_count + 1))


def derive_skeleton(names: Sequence[str], limbs: Limbs = ()) -> Skeleton:
    """Create a skeleton with default sigmas from keypoint names and limbs.

    Args:
        names: the keypoint names, from which the flip indices are inferred.
        limbs: pairs of 0-based keypoint indices, from which the grouping order is inferred.

    Raises:
        InputError: if there are no names or more than `MAX_KEYPOINTS`, or a limb is out of range.
    """
    check_input(
        len(names) <= MAX_KEYPOINTS,
        f"got {len(names)} keypoints, which exceeds the limit of {MAX_KEYPOINTS}",
    )
    return Skeleton(
        names=tuple(names),
        limbs=limbs,
        mirror=infer_flip_indices(names),
        sigmas=(DEFAULT_SIGMA,) * len(names),
        grouping_order=_sort_by_centrality(len(names), limbs),
    )


def _sort_by_centrality(keypoint_count: int, limbs: Limbs) -> tuple[int, ...]:
    """Sort keypoints by their total graph distance to the others: the torso before extremities."""
    neighbors = defaultdict(set)
    for start, end in limbs:
        neighbors[start].add(end)
        neighbors[end].add(start)

    def compute_total_distance(source: int) -> int:
        """Search breadth-first. An unreachable keypoint has the distance `keypoint_count`."""
        visited = {source}
        frontier = {source}
        total_distance = 0
        for distance in range(keypoint_count):
            if not frontier:
                break
            total_distance += distance * len(frontier)
            frontier = set().union(*(neighbors[index] for index in frontier)) - visited
            visited |= frontier
        return total_distance + keypoint_count * (keypoint_count - len(visited))

    return tuple(sorted(range(keypoint_count), key=compute_total_distance))


def infer_flip_indices(names: Sequence[str]) -> tuple[int, ...] | None:
    """Infer the index of each keypoint after a horizontal flip from the keypoint names.

    This pairs `left_paw` with `right_paw`, `L_Eye` with `R_Eye`, and `legL1` with `legR1`.

    Returns:
        The K indices, or None if there is no pair, a left or right keypoint has no counterpart, or
        names repeat. Flipping with incorrect indices would corrupt the training labels.
    """
    indices_by_words = {_split_name(name): index for index, name in enumerate(names)}
    flip_indices = []
    for words in indices_by_words:
        flipped_words = tuple(_OPPOSITE_SIDES.get(word, word) for word in words)
        if flipped_words in indices_by_words:
            flip_indices.append(indices_by_words[flipped_words])
    if len(flip_indices) != len(names) or flip_indices == list(range(len(names))):
        return None
    return tuple(flip_indices)


@functools.cache
def _split_name(name: str) -> tuple[str, ...]:
    """Split a keypoint name into lowercase words, and expand `l` and `r` to `left` and `right`.

    Words end at separators, digits and changes of case, and after a leading `left` or `right`.
    """
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    words = re.findall(r"left|right|[^\W\d_]+|\d+", spaced_name)
    return tuple(_SIDE_ABBREVIATIONS.get(word, word) for word in words)
