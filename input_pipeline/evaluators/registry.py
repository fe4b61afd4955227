"""The evaluators, by the name that a dataset has as its `protocol`."""

from typing import TYPE_CHECKING

from crnet_jax.errors import InputError
from crnet_jax.registry import Registry

if TYPE_CHECKING:
    from input_pipeline.dataset import Dataset
    from input_pipeline.evaluators.base import Evaluator

EVALUATORS: Registry[Evaluator] = Registry(
    "evaluator",
    {
        "coco": "input_pipeline.evaluators.coco:CocoEvaluator",
        "mpii": "input_pipeline.evaluators.mpii:MpiiMultiPersonEvaluator",
        "mpii-single": "input_pipeline.evaluators.mpii:MpiiSinglePersonEvaluator",
    },
)


def create_evaluator(dataset: Dataset) -> Evaluator:
    """Return the evaluator of `dataset.protocol` for `dataset`.

    Raises:
        InputError: if no evaluator is registered under that name.
    """
    try:
        evaluator_class = EVALUATORS.get_class(dataset.protocol)
    except InputError as error:
        raise InputError(f"{dataset.source}: {error}") from error
    return evaluator_class(dataset)
