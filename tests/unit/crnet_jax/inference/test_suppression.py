import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.cocoeval import COCOeval

from crnet_jax.inference.suppression import apply_oks_nms
from crnet_jax.structures.known_skeletons import COCO


@given(st.integers(0, 10**6))
def test_nms_matches_greedy_suppression_with_pycocotools_oks(seed):
    rng = np.random.default_rng(seed)
    keypoints = rng.uniform(0, 99, (17, 2)) + rng.normal(size=(12, 17, 2)) * rng.uniform(1, 5)
    scores = np.sort(rng.random(12))[::-1]
    entries = []
    for points, score in zip(keypoints, scores, strict=True):
        values = np.c_[points, np.ones(17)].ravel()
        entries.append({"keypoints": values, "score": score, "area": 1e4, "bbox": [0, 0, 1, 1]})
    evaluation = COCOeval(iouType="keypoints")
    evaluation._gts[0, 0] = evaluation._dts[0, 0] = entries
    is_duplicate = evaluation.computeOks(0, 0) > 0.9
    expected = []
    for index in range(12):
        if not is_duplicate[index, expected].any():
            expected.append(index)

    selected = apply_oks_nms(keypoints, scores, np.full(12, 1e4), COCO.sigmas, 0.9, max_count=99)
    assert selected.tolist() == expected
