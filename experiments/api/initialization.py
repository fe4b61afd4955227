"""A run's initial weights, and the settings that it takes from their model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from crnet_jax import distributed
from crnet_jax.backbones.base import BACKBONES
from crnet_jax.config import ModelConfig
from crnet_jax.errors import InputError, check_input
from crnet_jax.io.config_json import encode_config
from crnet_jax.log import logger
from crnet_jax.methods.heatmap_method import REFINED_PART
from crnet_jax.models.interface import Variables
from crnet_jax.models.network import build_network
from crnet_jax.models.variables import initialize_variables
from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.weights.hub import DownloadError
from crnet_jax.weights.sources import load_source_model, read_source_config
from crnet_jax.weights.warm_start import transfer_weights
from experiments.api.recipe import Recipe


@dataclass(frozen=True)
class WarmStart:
    """Properties of the pose model that a run starts from, stored in run.json for resuming."""

    sigma: float
    refined_is_trained: bool


class InitialWeights(NamedTuple):
    """The variables at step 0. `warm_start` is None unless they come from a pose model."""

    variables: Variables
    warm_start: WarmStart | None = None


def create_random_weights(config: ModelConfig, seed: int) -> InitialWeights:
    """Return the variables that the initializers of `config`'s network give for `seed`."""
    network = build_network(config)
    return InitialWeights(initialize_variables(network, seed, config.preprocessing.input_shape))


def apply_init_shape(recipe: Recipe, stored: dict[str, Any] | None) -> Recipe:
    """Return `recipe` with the network and input size of `init`, if `shaped_by_init` is set.

    Overrides take precedence. A resumed run reads them from its `stored` settings instead, so
    `init` need not exist any more.

    Raises:
        InputError: if `init` has another type of config than the recipe's method.
    """
    if not recipe.shaped_by_init:
        return recipe
    config = recipe.create_model_config(COCO)

    def read_init_settings() -> dict[str, Any] | None:
        source = None if recipe.init in ("none", "imagenet") else read_source_config(recipe.init)
        if source is None:
            return None
        check_input(
            isinstance(source, type(config)),
            f"{recipe.init} is a {source.system} model with the method {source.method}, and this "
            f"recipe has {config.method}; finetune adapts associative_embedding models, "
            "finetune_cid instance_heatmap models, and finetune_topdown top-down ones",
        )
        return encode_config(source) | recipe.get_model_fields(source)

    if stored and stored["method"] != recipe.method:
        return recipe  # opening the workdir reports the difference
    settings = stored or distributed.broadcast_from_primary(read_init_settings, dict | None)
    if settings is None:
        return recipe
    return recipe.with_defaults(
        {
            "backbone": msgspec.convert(
                settings["network"], BACKBONES.get_class(settings["trunk"])
            ),
            "head": msgspec.convert(settings["network"], type(recipe.head)),
            **{name: settings[name] for name in recipe.get_model_fields(config) & settings.keys()},
        }
    )


def get_initial_weights(
    recipe: Recipe, config: ModelConfig, stored_settings: dict[str, Any] | None
) -> InitialWeights:
    """Return the weights of `recipe.init` on the primary process of a new run.

    Elsewhere they are random placeholders, which a checkpoint or a broadcast replaces.
    `stored_settings` are those of the run to resume, if any.
    """
    if stored_settings:
        warm_start = msgspec.convert(stored_settings.get("warm_start"), WarmStart | None)
        return create_random_weights(config, recipe.seed)._replace(warm_start=warm_start)
    init = recipe.init if distributed.is_primary_process() else "none"
    variables, local_warm_start = load_initial_weights(init, config, recipe.seed)
    warm_start = distributed.broadcast_from_primary(lambda: local_warm_start, WarmStart | None)
    return InitialWeights(variables, warm_start)


def load_initial_weights(init: str, config: ModelConfig, seed: int) -> InitialWeights:
    """Return the weights for `config` from the value of `--init`, and log their origin."""
    if init == "none":
        logger.info("starting from random weights")
        return create_random_weights(config, seed)
    if init == "imagenet":
        init = config.backbone.get_imagenet_source()
    try:
        source = load_source_model(init, config)
    except DownloadError as error:
        raise InputError(f"{error}\nOr use --init none to start from random weights") from error
    result = transfer_weights(source, config, seed)
    logger.info(f"loaded from {init}: {', '.join(result.loaded)}")
    logger.info(f"newly initialized: {', '.join(result.reinitialized) or 'nothing'}")
    if result.unused:
        logger.info(f"not loaded: its {', '.join(result.unused)}")
    if source.config.trunk_only:
        return InitialWeights(result.variables)
    is_refined_trained = REFINED_PART in result.loaded and source.config.reads_refined_map
    warm_start = WarmStart(source.config.heatmaps.sigma, is_refined_trained)
    return InitialWeights(result.variables, warm_start)
