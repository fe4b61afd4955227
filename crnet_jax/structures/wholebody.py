"""The feet, face and hands that COCO-WholeBody (Jin et al., 2020) adds to a body's keypoints."""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

from crnet_jax.structures.skeleton import DEFAULT_SIGMA, Skeleton, infer_flip_indices


class Part(NamedTuple):
    """The keypoints of one annotation field: the feet, the face or a hand."""

    names: tuple[str, ...]
    sigmas: tuple[float, ...]
    chains: tuple[tuple[str, ...], ...] = ()
    """Sequences of keypoint names, in which a limb connects each consecutive pair."""


_SIDES = "left", "right"
_FOOT_NAMES = "big_toe", "small_toe", "heel"
_FINGERS = "thumb", "forefinger", "middle_finger", "ring_finger", "pinky_finger"

# In thousandths, as in the dataset's evaluation code.
_FOOT_SIGMAS = 68, 66, 66, 92, 94, 94
_FACE_SIGMAS = (
    *(42, 43, 44, 43, 40, 35, 31, 25, 20, 23, 29, 32, 37, 38, 43, 41, 45),  # jaw
    *(13, 12, 11, 11, 12, 12, 11, 11, 13, 15),  # eyebrows
    *(9, 7, 7, 7, 12, 9, 8, 16, 10),  # nose
    *(17, 11, 9, 11, 9, 7, 13, 8, 11, 12, 10, 34),  # eyes
    *(8, 8, 9, 8, 8, 7, 10, 8, 9, 9, 9, 7, 7, 8, 11, 8, 8, 8, 10, 8),  # lips
)
_HAND_SIGMAS = 29, 22, 35, 37, 47, 26, 25, 24, 35, 18, 24, 22, 26, 17, 21, 21, 32, 20, 19, 22, 31

# A horizontal flip reverses each of these sequences of the 68 facial landmarks. The others, on the
# bridge of the nose, map to themselves.
_FACE_FLIP_SEQUENCES = (
    *(range(17), range(17, 27), range(31, 36)),
    *((36, 37, 38, 39, 42, 43, 44, 45), (40, 41, 46, 47)),
    *(range(48, 55), range(55, 60), range(60, 65), range(65, 68)),
)
_FLIPPED_FACE_NAMES = {
    f"face-{index}": f"face-{flipped_index}"
    for sequence in _FACE_FLIP_SEQUENCES
    for index, flipped_index in zip(sequence, reversed(sequence), strict=True)
}


def _convert_thousandths(values: tuple[int, ...]) -> tuple[float, ...]:
    return tuple(value / 1000 for value in values)


def _create_hand(side: str) -> Part:
    root = f"{side}_hand_root"
    fingers = [[f"{side}_{finger}{number}" for number in range(1, 5)] for finger in _FINGERS]
    names = root, *(name for finger in fingers for name in finger)
    chains = tuple((root, *finger) for finger in fingers)
    return Part(names, _convert_thousandths(_HAND_SIGMAS), chains)


PARTS = {
    "foot_kpts": Part(
        tuple(f"{side}_{name}" for side in _SIDES for name in _FOOT_NAMES),
        _convert_thousandths(_FOOT_SIGMAS),
        tuple((f"{side}_ankle", f"{side}_{name}") for side in _SIDES for name in _FOOT_NAMES),
    ),
    "face_kpts": Part(tuple(f"face-{i}" for i in range(68)), _convert_thousandths(_FACE_SIGMAS)),
    "lefthand_kpts": _create_hand("left"),
    "righthand_kpts": _create_hand("right"),
}
"""The parts by annotation field, in the order in which they follow the body's keypoints."""


def append_parts(body: Skeleton, keypoint_counts: Mapping[str, int]) -> Skeleton:
    """Return a skeleton of the body's keypoints followed by those of whole-body parts.

    Args:
        body: the skeleton of the `keypoints` field.
        keypoint_counts: the number of keypoints of each part to append, by its key in `PARTS`. A
            part whose count differs from COCO-WholeBody's gets numbered names and default sigmas,
            and disables flipping.
    """
    parts = [_create_part(field, count) for field, count in keypoint_counts.items()]
    names = list(body.names)
    sigmas = list(body.sigmas)
    for part in parts:
        names.extend(part.names)
        sigmas.extend(part.sigmas)

    limbs = list(body.limbs)
    for part in parts:
        for chain in part.chains:
            for start, end in pairwise(chain):
                if start in names:  # a foot's chain starts at an ankle, which the body may lack
                    limbs.append((names.index(start), names.index(end)))

    has_standard_parts = all(part in PARTS.values() for part in parts)
    return Skeleton(
        names=tuple(names),
        limbs=tuple(limbs),
        mirror=_extend_flip_indices(body, names) if has_standard_parts else None,
        sigmas=tuple(sigmas),
        grouping_order=(*body.grouping_order, *range(len(body), len(names))),
    )


def _create_part(field: str, keypoint_count: int) -> Part:
    if keypoint_count == len(PARTS[field].names):
        return PARTS[field]
    names = tuple(f"{field}_{number}" for number in range(1, keypoint_count + 1))
    return Part(names, (DEFAULT_SIGMA,) * keypoint_count)


def _extend_flip_indices(body: Skeleton, names: list[str]) -> tuple[int, ...] | None:
    """Return the flip indices of `names`, which start with the body's, or None if unknown."""
    part_names = names[len(body) :]
    # The dummy pair avoids a None result for a face alone, whose names have no left or right.
    part_flip_indices = infer_flip_indices([*part_names, "left", "right"])
    if body.mirror is None or part_flip_indices is None:
        return None
    flip_indices = list(body.mirror)
    for index in part_flip_indices[:-2]:
        name = part_names[index]
        flip_indices.append(names.index(_FLIPPED_FACE_NAMES.get(name, name)))
    return tuple(flip_indices)


def count_body_keypoints(skeleton: Skeleton) -> int:
    """Return the number of keypoints before the first appended part, or K if there is no part."""
    first_names = {part.names[0] for part in PARTS.values()} | {f"{field}_1" for field in PARTS}
    for index, name in enumerate(skeleton.names):
        if name in first_names:
            return index
    return len(skeleton)
