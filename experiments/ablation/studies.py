"""The rows of each study, as changes to a base recipe, with the papers' AP on COCO val2017."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from crnet_jax.config import round_input_size
from experiments.api import BottomUpRecipe, Recipe
from experiments.coco_w32_fast import apply_fast_settings, halve_schedule, replace_tags


class StudyRow(NamedTuple):
    """One configuration of a study."""

    label: str
    recipe: Recipe
    subpixel: str
    """The sub-pixel refinement that the paper uses for this row."""
    papers_ap: float | None = None
    """The AP that the paper reports, if any."""


class Study(NamedTuple):
    """A comparison of variants of one recipe."""

    title: str
    base_recipes: dict[str, str]
    """The name of the base recipe at each scale."""
    create_rows: Callable[[Any], list[StudyRow]]
    """Maps the base recipe to the rows."""


_CONTEXT_PARTS = "pyramid_stem", "cfem"
_ALL_PARTS = *_CONTEXT_PARTS, "refined"


def _select_parts(base: Any, *parts: str, alpha: float | None = None) -> Recipe:
    """Return `base` as plain HRNet with only the named `parts` of CRNet, and any loss `alpha`."""
    backbone = replace(base.backbone, pyramid_stem="pyramid_stem" in parts, cfem="cfem" in parts)
    head = replace(base.head, refined="refined" in parts)
    loss = base.loss if alpha is None else replace(base.loss, alpha=alpha)
    return replace(base, backbone=backbone, head=head, loss=loss)


def _create_component_rows(base: BottomUpRecipe) -> list[StudyRow]:
    return [
        StudyRow("HRNet", _select_parts(base), "none", 63.9),
        StudyRow("+ pyramid stem", _select_parts(base, "pyramid_stem"), "none", 64.5),
        StudyRow("+ CFEM", _select_parts(base, *_CONTEXT_PARTS), "none", 67.5),
        StudyRow("+ refined network", _select_parts(base, *_ALL_PARTS, alpha=0), "refined", 66.7),
        StudyRow("+ loss at both scales", _select_parts(base, *_ALL_PARTS), "refined", 68.8),
    ]


def _create_alpha_rows(base: BottomUpRecipe) -> list[StudyRow]:
    # The paper gives numbers only for the points of its figure that Table 3 repeats.
    paper_aps = {0: 66.7, 0.3: None, 0.6: None, 0.9: 68.8}
    rows = [
        StudyRow(f"alpha {alpha}", _select_parts(base, *_ALL_PARTS, alpha=alpha), "refined", ap)
        for alpha, ap in paper_aps.items()
    ]
    # At alpha 1 the refined network gets no gradient, so the run without it is equivalent.
    return [*rows, StudyRow("alpha 1", _select_parts(base, *_CONTEXT_PARTS), "none")]


def _create_input_size_rows(base: BottomUpRecipe) -> list[StudyRow]:
    rows = []
    for fraction, hrnet_ap, context_ap in (0.5, 55.9, 61.2), (0.75, 61.7, 65.8), (1, 63.9, 67.5):
        input_size = round_input_size(fraction * base.input_size, base.backbone.size_multiple)
        resized = replace(base, input_size=input_size)
        with_context = _select_parts(resized, *_CONTEXT_PARTS)
        rows += [
            StudyRow(f"HRNet at {input_size}", _select_parts(resized), "none", hrnet_ap),
            StudyRow(f"+ pyramid and CFEM at {input_size}", with_context, "none", context_ap),
        ]
    return rows


def _create_decoding_rows(base: BottomUpRecipe) -> list[StudyRow]:
    return [
        StudyRow("no offset", _select_parts(base), "none", 63.9),
        StudyRow("quarter offset", _select_parts(base), "quarter", 65.3),
        StudyRow("DARK", _select_parts(base), "dark", 66.4),
        StudyRow("refined network", _select_parts(base, "refined"), "refined", 66.9),
    ]


def _create_clgs_rows(base: Any) -> list[StudyRow]:
    pyconv = replace(base, backbone=replace(base.backbone, global_context="none"))
    # A PyConv checkpoint cannot initialize a ResNet.
    init = "none" if base.init == "none" else "imagenet"
    resnet = replace(base, init=init, backbone=replace(pyconv.backbone, block="bottleneck"))
    return [
        StudyRow("Simple Baseline", resnet, "quarter", 70.4),
        StudyRow("+ PyConv", pyconv, "quarter", 71.2),
        StudyRow("+ GC blocks", base, "quarter", 71.7),
    ]


def _create_recipe_rows(base: BottomUpRecipe) -> list[StudyRow]:
    fast = apply_fast_settings(base)
    return [
        StudyRow("the paper's recipe", base, "refined", 68.8),
        StudyRow("fast, in half the steps", halve_schedule(fast), "dark"),
        StudyRow("fast, in as many steps", fast, "dark"),
    ]


def _create_tag_weight_rows(base: BottomUpRecipe) -> list[StudyRow]:
    """Vary the tag loss on plain HRNet, which is the fastest network to train."""

    def create_row(label: str, pull_weight: float | None, push_weight: float | None) -> StudyRow:
        loss = replace(base.loss, pull_weight=pull_weight, push_weight=push_weight)
        return StudyRow(label, _select_parts(replace(base, loss=loss)), "dark")

    return [
        create_row("the default", None, None),
        create_row("both 2e-4", 2e-4, 2e-4),
        create_row("HigherHRNet's 1e-3", 1e-3, 1e-3),
        create_row("5e-4 and 1.5e-3, as in finetune", 5e-4, 1.5e-3),
    ]


def _create_grouping_rows(base: BottomUpRecipe) -> list[StudyRow]:
    """Compare the bottom-up methods on the backbone, schedule and augmentation of `base`."""
    instances = replace_tags(base)
    without_prior = replace(instances, head=replace(instances.head, keypoint_prior=False))
    return [
        StudyRow("tags", replace(base, head=replace(base.head, refined=False)), "dark"),
        StudyRow("instance heatmaps, CID's head", without_prior, "dark"),
        StudyRow("+ keypoint prior", instances, "dark"),
    ]


def _create_peak_rows(base: BottomUpRecipe) -> list[StudyRow]:
    def create_row(label: str, **settings: Any) -> StudyRow:
        return StudyRow(label, replace(base, decoder=replace(base.decoder, **settings)), "refined")

    rows = [create_row(f"threshold {value}", threshold=value) for value in (0.03, 0.1, 0.2)]
    return [*rows, create_row("peaks from the refined map", peaks_from="refined")]


_CRNET_RECIPES = {"small": "small_crnet", "photos": "photo_crnet", "full": "coco_w32"}
_CLGS_RECIPES = {"small": "small_clgs", "full": "coco_clgs"}

SCALES = tuple(_CRNET_RECIPES)

STUDIES = {
    "components": Study("CRNet's Table 3", _CRNET_RECIPES, _create_component_rows),
    "alpha": Study("CRNet's Figure 8", _CRNET_RECIPES, _create_alpha_rows),
    "input-size": Study("CRNet's Table 4", _CRNET_RECIPES, _create_input_size_rows),
    "decoding": Study("CRNet's Table 5", _CRNET_RECIPES, _create_decoding_rows),
    "clgs": Study("CLGS's Table 1", _CLGS_RECIPES, _create_clgs_rows),
    "recipe": Study(
        "The optimizer and schedule of coco_w32_fast", _CRNET_RECIPES, _create_recipe_rows
    ),
    "grouping": Study("Tags against instance heatmaps", _CRNET_RECIPES, _create_grouping_rows),
    "tag-weights": Study("The weight of the tag loss", _CRNET_RECIPES, _create_tag_weight_rows),
    "peaks": Study("Keypoint detection", _CRNET_RECIPES, _create_peak_rows),
}
