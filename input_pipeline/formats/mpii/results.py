"""Reads and writes MPII results files, in the multi-person and single-person layouts."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy  # loads `scipy.io` on first use

from crnet_jax.errors import check_input
from crnet_jax.io.files import write_atomically
from crnet_jax.structures.known_skeletons import MPII
from crnet_jax.structures.poses import Poses
from input_pipeline.formats.mpii import matlab
from input_pipeline.formats.mpii.records import COORDINATE_ORIGIN, parse_keypoints


def read_groups(path: Path) -> list[Poses]:
    """Read the variable `pred`, which has an `annorect` of scored keypoints for each group.

    Returns:
        Each group's predictions in 0-based pixels, with NaN for a missing keypoint.

    Raises:
        InputError: if the file has another layout, or a keypoint has no score.
    """
    predictions = _read_variable(path, "pred")
    groups = []
    with matlab.translate_layout_errors(path, "a list of MPII groups"):
        for number, entry in enumerate(matlab.list_structs(predictions), start=1):
            people = map(parse_keypoints, matlab.list_structs(entry, "annorect"))
            nonempty_people = [person for person in people if not np.isnan(person).all()]
            keypoints = np.reshape(nonempty_people, (-1, len(MPII), 3))
            points, scores = keypoints[..., :2], keypoints[..., 2]
            check_input(
                (np.isnan(points[..., 0]) | ~np.isnan(scores)).all(),
                f"a keypoint of group {number} has no score",
            )
            groups.append(Poses(points - COORDINATE_ORIGIN, scores, np.ones(len(keypoints))))
    return groups


def read_single_people(path: Path) -> list[Poses]:
    """Read the variable `preds`, with shape (N, 16, 2 or 3) or its transpose.

    Returns:
        One pose in 0-based pixels for each of the N people. All scores are 1.

    Raises:
        InputError: if the file has another layout.
    """
    predictions = _read_variable(path, "preds")
    with matlab.translate_layout_errors(path, "an array of keypoints"):
        keypoints = predictions.astype(float)
        check_input(
            keypoints.ndim == 3 and keypoints.shape[1] == len(MPII),
            f"preds must have shape (N, 16, 2), got {keypoints.shape}",
        )
        if keypoints.shape[2] not in (2, 3):
            keypoints = keypoints.T
    scores = np.ones((1, len(MPII)))
    return [
        Poses(person[None, :, :2] - COORDINATE_ORIGIN, scores, scores[:, 0]) for person in keypoints
    ]


def write_groups(path: Path, names: Sequence[str], groups: Sequence[Poses]) -> None:
    """Write the variable `pred`, for the multi-person evaluation toolkit.

    Args:
        path: the `.mat` file.
        names: the image name of each group.
        groups: the predictions of each group, in 0-based pixels.
    """
    # The toolkit skips the ground truth of a group without predictions, which inflates the score.
    # Such a group is therefore written with one person who has no keypoints.
    empty_person = {"point": matlab.create_struct_array(id=[], x=[], y=[], score=[])}
    annorects = []
    for poses in groups:
        people = list(map(_encode_annopoints, poses.keypoints, poses.keypoint_scores, strict=True))
        annorects.append(matlab.create_struct_array(annopoints=people or [empty_person]))
    images = [{"name": name} for name in names]
    _write_variables(path, pred=matlab.create_struct_array(image=images, annorect=annorects))


def write_single_people(path: Path, people: Sequence[Poses]) -> None:
    """Write the variable `preds` (N, 16, 2): the first pose of each of `people`, or NaN."""
    missing_pose = np.full((len(MPII), 2), np.nan)
    keypoints = np.array([poses.keypoints[0] if len(poses) else missing_pose for poses in people])
    _write_variables(path, preds=keypoints + COORDINATE_ORIGIN)


def is_results_file(path: Path) -> bool:
    """Return whether `path` contains only predictions. Raise `InputError` if it is corrupt."""
    return path.is_file() and set(matlab.read_variables(path)) <= {"pred", "preds"}


def _encode_annopoints(keypoints: np.ndarray, scores: np.ndarray) -> dict[str, np.ndarray]:
    x, y = keypoints.T.astype(float) + COORDINATE_ORIGIN
    ids = np.arange(len(MPII), dtype=float)
    return {"point": matlab.create_struct_array(id=ids, x=x, y=y, score=scores.astype(float))}


def _read_variable(path: Path, name: str) -> np.ndarray:
    check_input(
        path.suffix.lower() in matlab.SUFFIXES,
        f"{path}: MPII predictions must be a .mat or .h5 file",
    )
    variables = matlab.read_variables(path)
    check_input(
        name in variables,
        f"{path}: has the variables {', '.join(variables)}, but these labels need {name}",
    )
    return variables[name]


def _write_variables(path: Path, **variables: np.ndarray) -> None:
    buffer = io.BytesIO()
    scipy.io.savemat(buffer, variables, do_compression=True)
    write_atomically(path, buffer.getvalue())
