"""Trains and scores the runs of a study. Rows and studies with equal settings share one run."""

import functools
import hashlib
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import jax
import msgspec

from crnet_jax import distributed, load
from crnet_jax.evaluation import get_primary_metric
from crnet_jax.io.files import AnyPath, read_json, write_json
from crnet_jax.io.model_io import LAST_DIRECTORY
from crnet_jax.log import logger
from crnet_jax.settings import get_changed_settings
from experiments.ablation.results import RowResult
from experiments.ablation.studies import StudyRow
from experiments.api.box_sources import get_dataset_boxes
from experiments.api.dataset_prediction import predict_dataset
from experiments.api.recipe import Recipe
from experiments.api.training import run_training
from input_pipeline.dataset import Dataset
from input_pipeline.evaluators.registry import create_evaluator
from input_pipeline.splits import Splits


@dataclass(frozen=True)
class StudyRunner:
    """Trains recipes and scores them, and caches both results in `directory`.

    A run's directory is named by a digest of everything that determines its weights, and a score
    file by a digest of everything else that determines the score.
    """

    directory: AnyPath
    train_dataset: Dataset
    test_dataset: Dataset
    boxes: str | None = None
    """A COCO detections file for top-down models. None: the ground-truth boxes."""

    def score_rows(self, rows: Sequence[StudyRow], seeds: Sequence[int]) -> list[RowResult]:
        """Return the scores of each row for each seed, in AP points. All processes must call it."""
        results = [RowResult(row.label, row.papers_ap, [], []) for row in rows]
        for seed in seeds:
            for row, result in zip(rows, results, strict=True):
                recipe = replace(row.recipe, seed=seed)
                result.scores.append(100 * self.score_recipe(recipe, row.subpixel))
                result.dark_scores.append(100 * self.score_recipe(recipe, "dark"))
        return results

    def score_recipe(self, recipe: Recipe, subpixel: str) -> float:
        """Train `recipe` unless it is cached, and return its primary metric with `subpixel`.

        The last step is scored, because selecting the best step would tune on the test images.
        """
        skeleton = self.train_dataset.get_labelled_skeleton()
        decoder = asdict(recipe.create_model_config(skeleton).decoder)
        decoder["subpixel"] = subpixel
        workdir = self.get_run_directory(recipe)
        score_path = workdir / "scores" / f"{_compute_digest(decoder, self._test_inputs)}.json"

        if not distributed.broadcast_from_primary(score_path.exists, bool):
            logger.info(f"the run is {workdir}")
            # Rows that differ only in the decoder must resume the same run.
            training_recipe = replace(recipe, decoder=type(recipe)().decoder)  # type: ignore[call-arg]
            run_training(training_recipe, Splits(self.train_dataset, None), workdir)
            estimator = load(workdir / LAST_DIRECTORY, precision=recipe.precision, **decoder)
            boxes = get_dataset_boxes(estimator, self.test_dataset, self.boxes)
            results = predict_dataset(estimator, self.test_dataset, boxes=boxes)
            if distributed.is_primary_process():
                scores = create_evaluator(self.test_dataset).compute_scores(results)
                write_json(score_path, {"decoder": decoder, "scores": scores}, indent=2)
            jax.clear_caches()  # frees this run's compiled programs
        return distributed.broadcast_from_primary(
            lambda: get_primary_metric(read_json(score_path, dict)["scores"]), float
        )

    def get_run_directory(self, recipe: Recipe) -> AnyPath:
        """Return the workdir of `recipe`. A new setting that is disabled does not change it."""
        # The loss's derived defaults may differ between releases, so their values are hashed.
        recipe = replace(recipe, loss=recipe.resolve_defaults(None).loss)
        settings = recipe.get_immutable_settings()
        del settings["decoder"]
        changes = get_changed_settings(settings, recipe.get_original_defaults())
        return self.directory / _compute_digest(changes, self._train_fingerprint)

    @functools.cached_property
    def _train_fingerprint(self) -> object:
        return self.train_dataset.compute_fingerprint()

    @functools.cached_property
    def _test_inputs(self) -> tuple[object, ...]:
        """The values, besides the weights and the decoder, that determine a score."""
        boxes_digest = None
        if self.boxes:
            boxes_digest = hashlib.sha256(Path(self.boxes).read_bytes()).hexdigest()
        region_fingerprints = (
            self.train_dataset.compute_region_fingerprint(),
            self.test_dataset.compute_region_fingerprint(),
        )
        return (
            self.test_dataset.compute_fingerprint(),
            self.test_dataset.get_labelled_skeleton().sigmas,
            boxes_digest,
            region_fingerprints,
        )


def _compute_digest(*settings: object) -> str:
    """Hash `settings`. An integer hashes as the equal float, so `0` and `0.0` share a run."""
    text = msgspec.json.encode(settings, order="sorted")
    return hashlib.sha256(re.sub(rb"(\d)\.0\b", rb"\1", text)).hexdigest()[:12]
