"""The initial weights of complete networks, whose `init` is slow to compile."""

import pytest

from crnet_jax.models.network import build_network
from tests.helpers.initializers import assert_initialization_matches_flax
from tests.helpers.support import create_tiny_config, create_tiny_top_down_config


@pytest.mark.parametrize(
    "config", [create_tiny_config(), create_tiny_top_down_config()], ids=["crnet", "clgs"]
)
def test_numpy_initialization_has_distribution_of_flax_init(config):
    assert_initialization_matches_flax(build_network(config))
