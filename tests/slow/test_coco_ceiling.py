"""`crnet data check --recipe` on real COCO labels."""

import pytest

from tests.helpers.support import run_crnet


@pytest.mark.parametrize("recipe", ["coco_w32", "coco_w32_cid", "coco_higherhrnet_w32"])
def test_ceiling_ap_of_coco_labels(real_data, recipe):
    path = real_data / "coco" / "annotations" / "person_keypoints_val2017.json"
    report = run_crnet("data", "check", path, "--recipe", recipe).json
    assert report.pop("ceiling_ap") >= 0.98 and report.pop("sizes")
    assert report == {"images": 200, "instances": 485, "keypoints": 17, "problems": []}
