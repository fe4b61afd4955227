"""The skeletons of public datasets, which are recognized by their keypoint names."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from crnet_jax.structures.skeleton import Limbs, Skeleton, derive_skeleton
from crnet_jax.structures.wholebody import PARTS, append_parts


def _create_sided_names(*parts: str) -> list[str]:
    return [f"{side}_{part}" for part in parts for side in ("left", "right")]


def _parse_limb_chains(names: Sequence[str], chains: Sequence[str]) -> Limbs:
    """Return the unique limbs between consecutive names in each space-separated chain.

    A chain is read twice: with `*` replaced by `left`, and by `right`.
    """
    limbs: list[tuple[int, int]] = []
    for chain in chains:
        for side in ("left", "right"):
            indices = [names.index(name) for name in chain.replace("*", side).split()]
            limbs.extend(pairwise(indices))
    return tuple(dict.fromkeys(limbs))


def _create_skeleton(
    names: Sequence[str], chains: Sequence[str], sigmas: Sequence[float] = ()
) -> Skeleton:
    return derive_skeleton(names, _parse_limb_chains(names, chains)).with_sigmas(sigmas)


_LIMB_NAMES = _create_sided_names("shoulder", "elbow", "wrist", "hip", "knee", "ankle")
_LIMB_SIGMAS = (0.079, 0.079, 0.072, 0.072, 0.062, 0.062, 0.107, 0.107, 0.087, 0.087, 0.089, 0.089)
_ARM_AND_LEG_CHAIN = "*_wrist *_elbow *_shoulder *_hip *_knee *_ankle"

COCO = replace(
    derive_skeleton(
        ["nose", *_create_sided_names("eye", "ear"), *_LIMB_NAMES],
        limbs=(
            *((0, 1), (0, 2), (1, 2), (1, 3), (2, 4), (3, 5), (4, 6)),  # head
            *((5, 6), (5, 11), (6, 12), (11, 12)),  # torso
            *((5, 7), (7, 9), (6, 8), (8, 10)),  # arms
            *((11, 13), (13, 15), (12, 14), (14, 16)),  # legs
        ),
    ),
    sigmas=(0.026, 0.025, 0.025, 0.035, 0.035, *_LIMB_SIGMAS),
    grouping_order=(0, 1, 2, 3, 4, 5, 6, 11, 12, 7, 8, 9, 10, 13, 14, 15, 16),  # HigherHRNet's
)

CROWDPOSE = _create_skeleton(
    [*_LIMB_NAMES, "head", "neck"],
    [_ARM_AND_LEG_CHAIN, "head neck *_shoulder", "left_hip right_hip"],
    (*_LIMB_SIGMAS, 0.079, 0.079),
)

AIC = _create_skeleton(
    [
        *("right_shoulder", "right_elbow", "right_wrist"),
        *("left_shoulder", "left_elbow", "left_wrist"),
        *("right_hip", "right_knee", "right_ankle", "left_hip", "left_knee", "left_ankle"),
        *("head_top", "neck"),
    ],
    [_ARM_AND_LEG_CHAIN, "head_top neck *_shoulder", "left_hip right_hip"],
    (
        *(0.01388152, 0.01515228, 0.01057665, 0.01417709, 0.01497891, 0.01402144),
        *(0.03909642, 0.03686941, 0.01981803, 0.03843971, 0.03412318, 0.02415081),
        *(0.01291456, 0.01236173),
    ),
)

AP10K = _create_skeleton(
    [
        *("left_eye", "right_eye", "nose", "neck", "root_of_tail"),
        *("left_shoulder", "left_elbow", "left_front_paw"),
        *("right_shoulder", "right_elbow", "right_front_paw"),
        *("left_hip", "left_knee", "left_back_paw", "right_hip", "right_knee", "right_back_paw"),
    ],
    [
        "*_eye nose neck root_of_tail *_hip *_knee *_back_paw",
        "neck *_shoulder *_elbow *_front_paw",
    ],
    # MMPose's values, which published scores use. They follow COCO's by index, not by name.
    (0.025, 0.025, 0.026, 0.035, 0.035, *_LIMB_SIGMAS),
)

MPII = _create_skeleton(
    [
        *("right_ankle", "right_knee", "right_hip", "left_hip", "left_knee", "left_ankle"),
        *("pelvis", "thorax", "upper_neck", "head_top"),
        *("right_wrist", "right_elbow", "right_shoulder"),
        *("left_shoulder", "left_elbow", "left_wrist"),
    ],
    ["head_top upper_neck thorax pelvis *_hip *_knee *_ankle", "thorax *_shoulder *_elbow *_wrist"],
)

WHOLEBODY = append_parts(COCO, {field: len(part.names) for field, part in PARTS.items()})

_HUMAN_SKELETONS = COCO, CROWDPOSE, AIC, MPII, WHOLEBODY


def is_human(skeleton: Skeleton) -> bool:
    """Return whether `skeleton` has the keypoints of a known human pose dataset."""
    return any(known.has_same_keypoints(skeleton.names) for known in _HUMAN_SKELETONS)


def create_skeleton_from_names(
    names: Sequence[str],
    limbs: Sequence[tuple[int, int]] = (),
    sigmas: Sequence[float] | None = None,
    mirror: Sequence[int] | None = None,
) -> Skeleton:
    """Create a dataset's skeleton, and fill in the fields that the dataset does not specify.

    Missing fields come from the known skeleton with the same keypoints, or from `derive_skeleton`.

    Args:
        names: the K keypoint names.
        limbs: pairs of 0-based keypoint indices.
        sigmas: K OKS sigmas, or one for all keypoints.
        mirror: the index of each keypoint after a horizontal flip. The identity is ignored, because
            annotation tools write it when they have no left-right pairs.

    Raises:
        InputError: if the arguments do not form a valid `Skeleton`.
    """
    for known in (*_HUMAN_SKELETONS, AP10K):
        if known.has_same_keypoints(names):
            skeleton = replace(
                known, names=tuple(names), limbs=tuple(limbs) if limbs else known.limbs
            )
            break
    else:
        skeleton = derive_skeleton(names, tuple(limbs))
    if mirror and list(mirror) != list(range(len(names))):
        skeleton = replace(skeleton, mirror=tuple(mirror))
    return skeleton.with_sigmas(sigmas)
