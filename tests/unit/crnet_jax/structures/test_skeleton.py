from dataclasses import replace

import numpy as np
import pytest
from pycocotools.cocoeval import Params

from crnet_jax import InputError
from crnet_jax.structures.known_skeletons import COCO, create_skeleton_from_names
from crnet_jax.structures.skeleton import infer_flip_indices
from tests.helpers.support import read_coco


def test_coco_has_official_sigmas_and_flip_indices():
    np.testing.assert_allclose(COCO.sigmas, Params("keypoints").kpt_oks_sigmas)
    assert COCO.mirror == (0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15)
    title_case_names = [name.replace("_", " ").title() for name in COCO.names]
    assert create_skeleton_from_names(title_case_names).sigmas == COCO.sigmas


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["left_paw", "tail", "right_paw"], (2, 1, 0)),
        (["L_Eye", "R_Eye", "Nose"], (1, 0, 2)),
        (["LShoulder", "RShoulder", "Left Hip", "Right Hip"], (1, 0, 3, 2)),
        (["forelegL1", "forelegR1", "leftear", "rightear"], (1, 0, 3, 2)),
        ([str(number) for number in range(1, 14)], None),
        (["left_paw", "right_paw", "left_ear"], None),
        (["left", "right", "left"], None),
    ],
)
def test_infer_flip_indices_pairs_left_and_right_names(names, expected):
    assert infer_flip_indices(names) == expected


def test_skeleton_rejects_flip_indices_that_are_not_self_inverse():
    with pytest.raises(InputError, match="own inverse"):
        replace(create_skeleton_from_names("abc"), mirror=(1, 2, 0))


def test_grouping_order_starts_at_most_central_keypoint():
    limbs = [(0, 1), (1, 2), (2, 3), (3, 4), (2, 5)]
    assert create_skeleton_from_names("abcdefg", limbs).grouping_order == (2, 1, 3, 5, 0, 4, 6)


@pytest.mark.parametrize(
    ("file_stem", "first_sigma"),
    [
        ("crowdpose/test_crowdpose", 0.079),
        ("aic/test_aic", 0.01388152),
        ("ap10k/test_ap10k", 0.025),
    ],
)
def test_known_skeleton_is_recognized_in_dataset_file(real_data, file_stem, first_sigma):
    skeleton = read_coco(real_data / "formats" / f"{file_stem}.json").skeleton
    assert skeleton.sigmas[0] == first_sigma and skeleton.mirror
    assert {index for limb in skeleton.limbs for index in limb} == set(range(len(skeleton)))
