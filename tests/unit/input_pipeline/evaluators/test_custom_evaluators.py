from dataclasses import replace

import numpy as np
import pytest

from crnet_jax import InputError
from crnet_jax.evaluation import get_primary_metric
from crnet_jax.structures.poses import Poses
from experiments.reporting.html_report import write_report
from experiments.reporting.reports import create_score_report
from input_pipeline.dataset_report import describe_split
from input_pipeline.evaluators.base import Evaluator
from input_pipeline.evaluators.coco import CocoEvaluator
from input_pipeline.evaluators.registry import EVALUATORS, create_evaluator
from input_pipeline.holdout import split_holdout
from input_pipeline.overlap import find_shared_images
from tests.helpers.support import read_coco, write_dataset


class CountEvaluator(Evaluator):
    def compute_scores(self, results):
        is_correct = [
            len(poses) == len(sample.instance_indices)
            for sample, poses in zip(self.samples, self.get_poses(results), strict=True)
        ]
        return {"count_accuracy": sum(is_correct) / len(is_correct)}


@pytest.fixture
def dataset(tmp_path):
    return read_coco(write_dataset(tmp_path / "data"))


@pytest.fixture
def register_evaluator(dataset, monkeypatch):
    """Return a function that registers a class for one test, and creates it on `dataset`."""
    monkeypatch.setattr(EVALUATORS, "_plugins", {})
    monkeypatch.setattr(EVALUATORS, "_plugin_names", {})

    def register_class(evaluator_class):
        EVALUATORS.register("custom")(evaluator_class)
        return create_evaluator(replace(dataset, protocol="custom"))

    return register_class


def create_results_with_one_miss(evaluator):
    poses = [
        Poses(labels[..., :2], np.ones(labels.shape[:2]), np.ones(len(labels)))
        for labels in (sample.image.labelled_keypoints for sample in evaluator.samples)
    ]
    poses[0] = poses[0].select(np.array([0]))
    return evaluator.create_results(poses, category_id=1)


def test_evaluator_with_only_scores_has_results_file_and_reports(register_evaluator, tmp_path):
    evaluator = register_evaluator(CountEvaluator)
    path = tmp_path / evaluator.results_file_name
    with evaluator.claim_output(path):
        evaluator.write_results(path, create_results_with_one_miss(evaluator))
    results = evaluator.read_results(path)

    report = create_score_report(evaluator, results, "subject")
    assert report.fields == {"count_accuracy": 0.75, "predictions": 7}
    assert report.text.split() == ["subject", "count_accuracy", "0.750"]
    write_report(tmp_path / "report.html", "subject", evaluator.dataset, evaluator, results, 0.1)
    assert "<th>count_accuracy</th>" in (tmp_path / "report.html").read_text()


def test_coco_subclass_adds_score_and_changes_primary_metric(register_evaluator, dataset, tmp_path):
    class RecallEvaluator(CocoEvaluator):
        def compute_scores(self, results):
            scores = super().compute_scores(results)
            return {"AR": scores["AR"]} | scores | {"miss_rate": 1 - scores["AR"]}

    evaluator = register_evaluator(RecallEvaluator)
    results = create_results_with_one_miss(evaluator)
    scores, curves = evaluator.compute_scores_and_curves(results)
    assert list(scores.items()) == list(evaluator.compute_scores(results).items())
    assert get_primary_metric(scores) == pytest.approx(7 / 8)
    assert scores["miss_rate"] == pytest.approx(1 / 8)
    assert scores["AP"] == create_evaluator(dataset).compute_scores(results)["AP"]
    assert curves[0.5].mean() == pytest.approx(scores["AP50"])
    assert type(evaluator.adapt_to_results(results)) is RecallEvaluator

    write_report(tmp_path / "report.html", "subject", evaluator.dataset, evaluator, results, 0.1)
    page = (tmp_path / "report.html").read_text()
    assert "<th>miss_rate</th>" in page and "<th>PCK</th>" in page
    assert page.count("<polyline") == 4 and page.count("<figure>") == 1


def test_evaluator_controls_holdout_overlap_and_summary(register_evaluator, dataset):
    class HalfSplitEvaluator(CountEvaluator):
        allows_shared_images = True

        def compute_holdout_size(self, total_weight):
            return total_weight // 2

        def describe_dataset(self):
            return ["custom line"]

    custom_dataset = register_evaluator(HalfSplitEvaluator).dataset
    assert [len(split.images) for split in split_holdout(dataset)] == [3, 1]
    assert [len(split.images) for split in split_holdout(custom_dataset)] == [2, 2]
    assert find_shared_images(dataset, dataset)
    assert not find_shared_images(custom_dataset, custom_dataset)
    assert "  custom line" in describe_split(custom_dataset)


def test_unregistered_protocol_error_names_dataset_and_registered_names(dataset):
    assert EVALUATORS.list_names() == ["coco", "mpii", "mpii-single"]
    with pytest.raises(InputError, match=r"labels\.json: the evaluator 'custom' .* mpii-single"):
        create_evaluator(replace(dataset, protocol="custom"))
