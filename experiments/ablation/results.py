"""Formats a study's scores as a Markdown table and an SVG plot, in AP points from 0 to 100."""

import io
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FIGURE_WIDTH_INCHES = 8.5
_ROW_HEIGHT_INCHES = 0.3
_MARGIN_HEIGHT_INCHES = 0.9


class RowResult(NamedTuple):
    """The scores of one row of a study. The fields are keys of `ablate --json`."""

    label: str
    papers_ap: float | None
    """The AP that the paper reports on COCO val2017, if any."""
    scores: list[float]
    """The AP of each seed, decoded as in the paper."""
    dark_scores: list[float]
    """The AP of the same runs with DARK, which removes the heatmap's quantization error."""


def format_table(results: Sequence[RowResult]) -> str:
    """Return a Markdown table with each row's mean and standard deviation over the seeds."""
    lines = [
        "| Row | The paper, on COCO | Ours | Each seed | Ours, with DARK |",
        "|---|---|---|---|---|",
    ]
    for result in results:
        cells = [
            result.label,
            "" if result.papers_ap is None else str(result.papers_ap),
            _format_mean(result.scores),
            ", ".join(f"{score:.1f}" for score in result.scores),
            _format_mean(result.dark_scores),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def render_plot(results: Sequence[RowResult]) -> str:
    """Return an SVG dot plot of the measured scores, and of the paper's if it reports any.

    The two panels have separate x-axes, since only the differences between rows are comparable.
    Their markers are in the SVG groups `measured` and `paper`.
    """
    import matplotlib
    from matplotlib.figure import Figure

    panels = [("measured", "Ours: each seed, and the mean", [result.scores for result in results])]
    paper_scores = [[] if result.papers_ap is None else [result.papers_ap] for result in results]
    if any(paper_scores):
        panels.append(("paper", "The paper, on COCO", paper_scores))

    height = _ROW_HEIGHT_INCHES * len(results) + _MARGIN_HEIGHT_INCHES
    figure = Figure(figsize=(_FIGURE_WIDTH_INCHES, height), layout="constrained")
    axes_row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (group_id, title, row_scores) in zip(axes_row, panels, strict=True):
        _plot_panel(axes, group_id, title, row_scores)
    axes_row[0].set_yticks(range(len(results)), [result.label for result in results])
    axes_row[0].set_ylim(len(results) - 0.5, -0.5)

    buffer = io.StringIO()
    # Text stays text, and fixed element ids make the file reproducible.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "crnet"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _format_mean(scores: list[float]) -> str:
    text = f"{statistics.mean(scores):.1f}"
    if len(scores) > 1:
        text += f" ± {statistics.stdev(scores):.1f}"
    return text


def _plot_panel(axes: Axes, group_id: str, title: str, row_scores: list[list[float]]) -> None:
    x_values, y_values = [], []
    for row_index, scores in enumerate(row_scores):
        x_values += scores
        y_values += [row_index] * len(scores)
        if len(scores) > 1:
            mean = statistics.mean(scores)
            axes.vlines(mean, row_index - 0.3, row_index + 0.3, color="black", linewidth=1)
    axes.plot(x_values, y_values, "o", color="#2f86c9", gid=group_id)
    axes.set_title(title, loc="left", fontsize="medium")
    axes.set_xlabel("AP")
    axes.grid(axis="x", color="#dddddd")
    axes.set_axisbelow(True)
