import numpy as np
import pytest

from crnet_jax.evaluation.pixel_error import KeypointErrors

# Two instances of size 20, whose penalty is 10. The second is missed.
ERRORS = KeypointErrors(
    distances=np.array([[3, 4, 12, 99], [np.inf] * 4]),
    scores=np.array([[0.6, 0.5, 0.1, 0.9], [-np.inf] * 4]),
    is_labelled=np.array([[True, True, True, False], [True, False, False, False]]),
    areas=np.array([400, 400]),
    sizes=np.array([20, 20]),
)


def test_summary_counts_what_each_error_excludes():
    assert ERRORS.summarize(score_cutoff=0.5) == pytest.approx(
        {
            "mean_pixel_error": 19 / 3,
            "rmse": 13 / 3**0.5,
            "missed_instances": 1,
            "mean_pixel_error_above_cutoff": 3.5,
            "rmse_above_cutoff": 5 / 2**0.5,
            "keypoints_below_cutoff": 2,
        }
    )
    assert ERRORS.summarize(score_cutoff=1)["rmse_above_cutoff"] is None


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("mean_pixel_error", (3 + 4 + 12 + 10) / 4),
        ("rmse", (9 + 16 + 144 + 100) ** 0.5 / 2),
        ("mean_pixel_error_above_cutoff", (3 + 10 + 12 + 10) / 4),
        ("rmse_above_cutoff", (9 + 100 + 144 + 100) ** 0.5 / 2),
    ],
)
def test_excluded_keypoints_are_penalized(metric, expected):
    assert ERRORS.compute_penalized_error(metric, score_cutoff=0.6) == pytest.approx(expected)
