import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crnet_jax import InputError, OneEuro, Poses, Tracker
from crnet_jax.video.smoothing import FilterState

FRAME_RATE = 25
TEMPLATE_POSE = np.array([[0, -50], [-20, -20], [20, -20], [-10, 50], [10, 50]], float)


def create_poses(*centers, score=0.9, rng=None, scale=1):
    """Return one template pose at each of `centers`, with Gaussian noise if there is an `rng`."""
    keypoints = TEMPLATE_POSE + np.reshape(centers, (-1, 1, 2))
    if rng is not None:
        keypoints += rng.normal(0, 1.5, keypoints.shape)
    keypoint_scores = np.full(keypoints.shape[:2], score)
    return Poses(scale * keypoints, keypoint_scores, np.full(len(centers), score))


def compute_track_ids(frames, **tracker_settings):
    tracker = Tracker(**tracker_settings)
    return [
        tracker.update(poses, index / FRAME_RATE).track_ids.tolist()
        for index, poses in enumerate(frames)
    ]


def test_new_instance_does_not_reuse_id_of_lost_track():
    left, middle, right = (0, 0), (200, 0), (400, 0)
    centers_per_frame = [[left], [middle, left], [right, left], [left, right], [], [left]]
    frames = [create_poses(*centers) for centers in centers_per_frame]
    assert compute_track_ids(frames) == [[1], [2, 1], [3, 1], [1, 3], [], [1]]


def create_crossing_frames(seed, speed, scale):
    """Return the poses and true IDs per frame of two instances. The first occludes the second."""
    rng = np.random.default_rng(seed)
    frames = []
    expected_ids = []
    for x in speed * np.arange(-25, 25):
        if abs(x) < 15:
            visible_indices = [0]
        elif frames:
            visible_indices = rng.permutation(2)
        else:
            visible_indices = [0, 1]
        centers = np.array([(x, 0), (-x, 4)])[visible_indices]
        frames.append(create_poses(*centers, rng=rng, scale=scale))
        expected_ids.append([index + 1 for index in visible_indices])
    return frames, expected_ids


@pytest.mark.parametrize("scale", [0.3, 1, 10])
@pytest.mark.parametrize("speed", [2, 3, 6, 15])
def test_identical_instances_keep_ids_during_occlusion(speed, scale):
    for seed in range(4):
        frames, expected_ids = create_crossing_frames(seed, speed, scale)
        assert compute_track_ids(frames) == expected_ids


@given(st.integers(0, 10**6), st.floats(2, 15), st.sampled_from([0.3, 1, 10]))
def test_identical_instances_keep_ids_after_occlusion(seed, speed, scale):
    # For up to 4% of seeds, the noise moves the visible pose nearer to the occluded track while the
    # two coincide, so this test compares only the frames in which both are visible.
    frames, expected_ids = create_crossing_frames(seed, speed, scale)
    for track_ids, expected in zip(compute_track_ids(frames), expected_ids, strict=True):
        assert len(track_ids) == len(expected)
        if len(expected) == 2:
            assert track_ids == expected


@pytest.mark.parametrize("spacing", [20, 35, 60])
def test_adjacent_instances_keep_ids_during_camera_motion(spacing):
    rng = np.random.default_rng(0)
    centers = np.array([(0, 0), (spacing, 0), (2 * spacing, 0)])
    camera_offsets = 40 * np.sin(np.arange(80) / 6)
    frames = [create_poses(*centers + np.array([x, 0]), rng=rng) for x in camera_offsets]
    assert compute_track_ids(frames) == [[1, 2, 3]] * 80


def test_pose_combining_two_instances_starts_no_track():
    first_frame = create_poses((0, 0), (60, 0))
    second_frame = create_poses((0, 0), (60, 0), (0, 0))
    second_frame.keypoints[2, 3:] = first_frame.keypoints[1, 3:]
    assert compute_track_ids([first_frame, second_frame]) == [[1, 2], [1, 2]]


def test_track_expires_after_max_gap():
    empty_frames = [create_poses()] * 30
    frames = [create_poses((0, 0)), *empty_frames, create_poses((0, 0))]
    assert compute_track_ids(frames)[-1] == [2]
    assert compute_track_ids(frames, max_gap=2)[-1] == [1]


def test_low_score_pose_continues_but_does_not_start_track():
    low_score_poses = create_poses((0, 0), score=0.15)
    frames = [low_score_poses, create_poses((0, 0)), low_score_poses]
    assert compute_track_ids(frames) == [[], [1], [1]]


def test_smoothing_reduces_jitter_and_follows_oscillation():
    def compute_mean_error(x_positions, smooth):
        tracker = Tracker(smooth)
        rng = np.random.default_rng(0)
        centers = [(x, 0) for x in x_positions]
        tracked_keypoints = [
            tracker.update(create_poses(center, rng=rng), index / FRAME_RATE).keypoints
            for index, center in enumerate(centers)
        ]
        errors = np.concatenate(tracked_keypoints) - create_poses(*centers).keypoints
        return np.linalg.norm(errors, axis=-1).mean()

    frame_indices = np.arange(100)
    for speed in (0, 8):
        positions = speed * frame_indices
        assert compute_mean_error(positions, True) < 0.7 * compute_mean_error(positions, False)
    oscillation = 40 * np.sin(frame_indices / 6)
    assert compute_mean_error(oscillation, True) < 2.5
    assert compute_mean_error(oscillation, OneEuro(beta=0)) > 6


def test_filter_with_zero_beta_is_first_order_low_pass():
    state = FilterState(np.zeros((1, 2)), np.zeros((1, 2)))
    next_state = OneEuro(min_cutoff=2, beta=0).filter_keypoints(
        state, np.ones((1, 2)), elapsed_seconds=0.1, body_length=50
    )
    np.testing.assert_allclose(next_state.keypoints, 0.1 / (0.1 + 1 / (4 * np.pi)))


def test_update_rejects_non_increasing_time():
    tracker = Tracker()
    tracker.update(create_poses(), 1)
    with pytest.raises(InputError, match="must be greater than the previous frame's time 1, got 1"):
        tracker.update(create_poses(), 1)


@pytest.mark.parametrize(
    ("constructor", "name", "value"),
    [
        (Tracker, "min_score", 1.5),
        (Tracker, "max_gap", 90),
        (OneEuro, "min_cutoff", 0),
        (OneEuro, "beta", -1),
        (OneEuro, "speed_cutoff", 0),
    ],
)
def test_invalid_setting_error_names_parameter_and_value(constructor, name, value):
    with pytest.raises(InputError, match=f"{name} must be .*, got {value}"):
        constructor(**{name: value})


def test_known_instances_keep_ids_across_long_gaps_and_jumps():
    gap = [[]] * (100 * FRAME_RATE)
    centers_per_frame = [
        [(0, 0), (1000, 0)],
        *gap,
        [(800, 300), (150, 200)],
        [(150, 200), (3000, 0)],
    ]
    frames = [create_poses(*centers) for centers in centers_per_frame]
    assert compute_track_ids(frames, instance_count=2)[-2:] == [[2, 1], [1, 2]]
    assert compute_track_ids(frames)[-2:] == [[3, 4], [4, 5]]


@given(st.integers(1, 4), st.integers(0, 1000))
def test_ids_never_exceed_instance_count_or_repeat(instance_count, seed):
    rng = np.random.default_rng(seed)
    grid = 1000 * np.argwhere(np.ones((3, 3)))
    frames = [create_poses(*rng.permutation(grid)[: rng.integers(6)]) for _ in range(12)]
    all_track_ids = compute_track_ids(frames, instance_count=instance_count, max_gap=0.05)
    for poses, track_ids in zip(frames, all_track_ids, strict=True):
        assert len(set(track_ids)) == len(track_ids) == min(len(poses), instance_count)
        assert set(track_ids) <= set(range(1, instance_count + 1))


def test_known_instances_keep_ids_during_occlusion():
    frames, expected_ids = create_crossing_frames(seed=0, speed=3, scale=1)
    assert compute_track_ids(frames, instance_count=2) == expected_ids
