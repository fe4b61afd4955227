"""Text that accompanies OKS-based scores. It imports no numerical library."""

from collections.abc import Sequence

NO_SCALE = (
    "AP is null: every instance is a single point without a box or an area, so OKS has no scale; "
    "use the pixel errors"
)


def describe_sigmas(sigmas: Sequence[float]) -> str:
    """Return a line that lists the OKS `sigmas`, or gives one value if all are equal."""
    if len(set(sigmas)) == 1:
        return f"OKS sigmas: {sigmas[0]:g} for every keypoint"
    return f"OKS sigmas: {' '.join(f'{sigma:g}' for sigma in sigmas)}"
