"""The reports that commands print."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from crnet_jax.errors import escape_line

if TYPE_CHECKING:
    from input_pipeline.evaluators.base import Evaluator


NO_POSES = (
    "no poses were predicted, so the score is 0; an untrained model has no peak above the threshold"
)


@dataclass(frozen=True)
class Report:
    """The result of a command."""

    fields: dict[str, Any]
    """Printed with --json."""
    text: str
    """Printed without --json."""
    failed: bool = False
    """Whether the exit status is 1."""


def create_score_report(
    evaluator: Evaluator, results: list[Any], subject: str, **fields: Any
) -> Report:
    """Score `results`, and return the scores and the evaluator's details as a report.

    Args:
        evaluator: the protocol and the labelled dataset.
        results: predictions in the evaluator's results format.
        subject: the first lines of the text, which say what was scored.
        **fields: additional `--json` fields.

    Raises:
        InputError: if the dataset has no labelled keypoints.
    """
    from crnet_jax.log import logger  # imports rich, which --help does not need

    fields["predictions"] = evaluator.count_predictions(results)
    if not fields["predictions"]:
        logger.warning(NO_POSES)
    scores = evaluator.compute_scores(results)
    details = evaluator.compute_details(results)
    if reason := evaluator.explain_missing_scores():
        logger.warning(reason)
    lines = [subject, *evaluator.describe_details(details)]
    lines += _format_table({name: [score] for name, score in scores.items()})
    if keypoint_columns := evaluator.tabulate_keypoints(details):
        names = list(evaluator.dataset.get_labelled_skeleton().names)
        lines += ["", *_format_table({"keypoint": names} | keypoint_columns)]
    return Report({**scores, **details, **fields}, "\n".join(lines))


def _format_table(columns: dict[str, list[Any]]) -> list[str]:
    """Return the lines of a right-aligned table, given the values under each heading."""
    aligned_columns = []
    for heading, values in columns.items():
        cells = [_format_cell(value) for value in (heading, *values)]
        width = max(map(len, cells)) + 2
        aligned_columns.append([cell.rjust(width) for cell in cells])
    return ["".join(row) for row in zip(*aligned_columns, strict=True)]


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3f}"
    return "-" if value is None else escape_line(value)
