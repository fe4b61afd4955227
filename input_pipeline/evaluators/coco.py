"""The COCO keypoint protocol."""

from typing import Any, override

from crnet_jax.evaluation import PrecisionCurves, Scores
from crnet_jax.evaluation.coco import (
    compute_coco_scores,
    compute_coco_scores_and_curves,
    get_max_detections,
    is_scored_by_category,
)
from crnet_jax.evaluation.messages import NO_SCALE, describe_sigmas
from crnet_jax.evaluation.pixel_error import KeypointErrors, measure_keypoint_errors
from input_pipeline.evaluators.base import Evaluator

# The keys of a `per_keypoint` row, with their column headings.
_KEYPOINT_COLUMNS = {
    "labelled": "labelled",
    "OKS": "OKS",
    "PCK": "PCK",
    "pixel_error": "error (px)",
}


class CocoEvaluator(Evaluator):
    """Scores whole images by OKS-based AP and AR, and reports pixel errors as details.

    To add a score or change the primary metric, override `compute_scores`:

        @EVALUATORS.register("coco-strict")
        class StrictEvaluator(CocoEvaluator):
            def compute_scores(self, results):
                scores = super().compute_scores(results)
                return {"AP75": scores["AP75"]} | scores
    """

    uses_sigmas = True

    @override
    def compute_scores(self, results: list[Any]) -> Scores:
        skeleton = self.dataset.get_labelled_skeleton()
        return compute_coco_scores(self.dataset.images, results, skeleton)

    @override
    def compute_scores_and_curves(self, results: list[Any]) -> tuple[Scores, PrecisionCurves]:
        skeleton = self.dataset.get_labelled_skeleton()
        scores, curves = compute_coco_scores_and_curves(self.dataset.images, results, skeleton)
        # pycocotools is slow, so it runs a second time only for a subclass with other scores.
        if type(self).compute_scores is not CocoEvaluator.compute_scores:
            scores = self.compute_scores(results)
        return scores, curves

    @override
    def compute_details(self, results: list[Any]) -> dict[str, Any]:
        skeleton = self.dataset.get_labelled_skeleton()
        errors = self.measure_errors(results)
        details: dict[str, Any] = errors.summarize(self.score_cutoff) | {
            "score_cutoff": self.score_cutoff,
            "sigmas": list(skeleton.sigmas),
            "max_detections": get_max_detections(self.dataset.images),
            "by_category": is_scored_by_category(results),
            "instances_without_scale": int((errors.areas == 0).sum()),
            "per_keypoint": errors.tabulate(skeleton),
        }
        if reason := self.explain_missing_scores():
            details["ap_unavailable"] = reason
        return details

    @override
    def measure_errors(self, results: list[Any]) -> KeypointErrors:
        return measure_keypoint_errors(self.dataset.images, results)

    @override
    def describe_details(self, details: dict[str, Any]) -> list[str]:
        matching = "within each category" if details["by_category"] else "across categories"
        lines = [
            describe_sigmas(details["sigmas"]),
            f"the best {details['max_detections']} detections per image are scored, "
            f"matched {matching}",
        ]
        if point_count := details["instances_without_scale"]:
            lines.append(
                f"{point_count} instances are single points without a scale, "
                "and so have no OKS or AP"
            )
        exclusions = {
            "": f"{details['missed_instances']} missed instances",
            "_above_cutoff": f"without the {details['keypoints_below_cutoff']} keypoints that are "
            f"missed or score under {details['score_cutoff']:g}",
        }
        for suffix, exclusion in exclusions.items():
            mean, rmse = details[f"mean_pixel_error{suffix}"], details[f"rmse{suffix}"]
            errors = (
                "errors undefined"
                if rmse is None
                else f"mean error {mean:.2f} px, RMSE {rmse:.2f} px"
            )
            lines.append(f"{exclusion}, {errors}")
        return lines

    @override
    def tabulate_keypoints(self, details: dict[str, Any]) -> dict[str, list[Any]]:
        rows = details["per_keypoint"]
        return {heading: [row[key] for row in rows] for key, heading in _KEYPOINT_COLUMNS.items()}

    @override
    def explain_missing_scores(self) -> str | None:
        return None if self.dataset.has_scale else NO_SCALE
