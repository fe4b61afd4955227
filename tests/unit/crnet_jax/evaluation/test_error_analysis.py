import numpy as np

from crnet_jax.evaluation.error_analysis import UNLABELLED, KeypointErrorType, classify_errors
from tests.helpers.support import read_coco, write_dataset

NAMES = ["nose", "left_paw", "right_paw", "neck", "tail", "hip"]
POSE_OFFSETS = np.array([[0, 0], [30, 0], [30, 30], [0, 30], [15, 15], [15, 0]])


def test_classify_errors_distinguishes_every_error_type(tmp_path):
    def set_keypoints(content):
        for entry, left in zip(content["annotations"], (5, 40), strict=True):
            visibility = [2, 2, 2, 2, 2, 0]
            entry["keypoints"] = (
                np.column_stack([POSE_OFFSETS + np.array([left, 15]), visibility]).ravel().tolist()
            )

    dataset = read_coco(write_dataset(tmp_path, NAMES, image_count=1, modify_content=set_keypoints))
    (image,) = dataset.images
    first, second = image.keypoints[..., :2]
    # With an area of 500 and sigma 0.07, the similarity is exp(-d^2 / 19.6).
    pose = np.array([first[0] + 1, first[2], first[2] + 2, first[3] + 4, second[4], first[5]])
    analysis = classify_errors(image, np.arange(2), np.stack([pose + 500, pose]), dataset.skeleton)

    expected_types = [
        KeypointErrorType.GOOD,
        KeypointErrorType.LEFT_RIGHT_SWAP,
        KeypointErrorType.JITTER,
        KeypointErrorType.MISS,
        KeypointErrorType.WRONG_INSTANCE,
    ]
    assert analysis.error_types.tolist() == [
        [*expected_types, UNLABELLED],
        [KeypointErrorType.MISSED_INSTANCE] * 5 + [UNLABELLED],
    ]
    np.testing.assert_allclose(
        analysis.oks, [np.exp(-np.array([2, 8, 32]) / 19.6).sum() / 5, 0], atol=1e-6
    )
    assert analysis.matched_instances.tolist() == [-1, 0]
