"""Compares converted functions in onnxruntime with their results in JAX."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from jax import lax

from crnet_jax import InputError
from crnet_jax.export.onnx_model import build_onnx_model

IMAGES = np.random.default_rng(0).normal(0, 2, (2, 7, 9, 4)).astype(np.float32)
NHWC = "NHWC", "HWIO", "NHWC"


def convert_function(function, x=IMAGES):
    signature = {"x": jax.ShapeDtypeStruct(x.shape, x.dtype)}
    return build_onnx_model(lambda x: {"y": function(x)}, signature, {})


def assert_matches_jax(function, x=IMAGES):
    model = convert_function(function, x)
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    (actual,) = session.run(["y"], {"x": x})
    expected = np.asarray(jax.jit(function)(x))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, strict=True)


def create_random_array(shape):
    return np.random.default_rng(1).normal(0, 0.5, shape).astype(np.float32)


def apply_convolution(
    x, kernel_shape, strides=(1, 1), padding="VALID", dimension_numbers=NHWC, **params
):
    kernel = create_random_array(kernel_shape)
    return lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=dimension_numbers, **params
    )


def parametrize_by_name(argument_names, cases):
    return pytest.mark.parametrize(argument_names, cases.values(), ids=cases.keys())


@parametrize_by_name(
    "layer",
    {
        "layer_norm": nn.LayerNorm(),
        "group_norm": nn.GroupNorm(2),
        "attention": nn.MultiHeadDotProductAttention(2),
        "remat": nn.remat(nn.Dense)(3),
        "conv": nn.Conv(6, (3, 2), (2, 1), feature_group_count=2),
        "conv_1d": nn.Conv(3, (3,), 2),
        "conv_dilated": nn.Conv(3, (3, 3), kernel_dilation=(2, 3)),
        "conv_circular": nn.Conv(3, (3, 3), padding="CIRCULAR"),
        "conv_transpose": nn.ConvTranspose(3, (4, 4), (2, 2)),
        "conv_transpose_odd": nn.ConvTranspose(3, (3, 2), (2, 3), "VALID"),
        "conv_transpose_kernel": nn.ConvTranspose(3, (3, 3), (2, 2), transpose_kernel=True),
    },
)
def test_flax_layer_matches_jax(layer):
    specs = jax.eval_shape(layer.init, jax.random.key(0), IMAGES)
    variables = jax.tree.map(lambda spec: create_random_array(spec.shape), specs)
    assert_matches_jax(partial(layer.apply, variables))


@parametrize_by_name(
    "function",
    {
        "gelu_tanh": nn.gelu,
        "gelu_erf": partial(nn.gelu, approximate=False),
        "tanh": nn.tanh,
        "softmax": nn.softmax,
        "log_softmax": nn.log_softmax,
        "elu": nn.elu,
        "glu": nn.glu,
        "mish": jax.nn.mish,
        "hard_swish": nn.hard_swish,
        "sinusoid": lambda x: jnp.sin(x) + jnp.cos(x) * jnp.abs(x) ** 0.3,
        "clamp": lambda x: lax.clamp(-1.0, jnp.ceil(x), 2.0),
        "float_remainder": lambda x: x % 1.5,
        "integer_remainder": lambda x: x.astype(int) % 3,
        "tile": lambda x: jnp.tile(x, (2, 1, 1, 3)),
        "reshape_with_permutation": lambda x: lax.reshape(x, (4, 126), (3, 1, 0, 2)),
        "interior_padding": lambda x: lax.pad(
            x, 5.0, [(0, 0, 0), (-1, 2, 1), (1, -3, 2), (0, 0, 0)]
        ),
        "scan": lambda x: lax.scan(lambda sums, row: (sums + row * x[0], None), x[1], x)[0],
        "scan_stacked": lambda x: lax.scan(lambda sums, row: (sums + row, sums * row), x[0], x)[1],
        "while": lambda x: lax.while_loop(lambda x: x.max() < 50, lambda x: 2 * x, x),
        "platform_dependent": lambda x: lax.platform_dependent(x, tpu=jnp.sin, default=jnp.cos),
    },
)
def test_function_matches_jax(function):
    assert_matches_jax(function)


@pytest.mark.parametrize("pool", [nn.max_pool, nn.avg_pool])
@pytest.mark.parametrize(
    ("window_shape", "strides", "padding"),
    [
        ((2, 2), (2, 2), "VALID"),
        ((3, 3), (2, 2), "SAME"),
        ((3, 2), (1, 3), ((2, 0), (1, 1))),
        ((3, 1), (1, 1), "SAME"),
        ((1, 1), (2, 2), "VALID"),
        ((1, 1), (1, 1), "VALID"),
        ((2, 2, 3), (1, 2, 2), "SAME"),
    ],
)
def test_pooling_matches_jax(pool, window_shape, strides, padding):
    negative_images = -np.abs(IMAGES)  # Padding with zeros would change their maximum.
    assert_matches_jax(lambda x: pool(x, window_shape, strides, padding), negative_images)


@parametrize_by_name(
    "function",
    {
        "mean_without_padding": lambda x: nn.avg_pool(x, (3, 3), (2, 2), "SAME", False),
        "max_of_zero_padded": lambda x: nn.max_pool(
            jnp.pad(-jnp.abs(x), ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (2, 2)
        ),
        "padding_over_window_size": lambda x: nn.avg_pool(x, (2, 2), (1, 1), ((3, 2), (0, 4))),
        "channels_first": lambda x: lax.reduce_window(
            x, -np.inf, lax.max, (1, 1, 3, 2), (1, 1, 2, 2), "SAME"
        ),
        "window_dilation": lambda x: lax.reduce_window(
            x, -np.inf, lax.max, (1, 2, 3, 1), (1, 1, 2, 1), "SAME", window_dilation=(1, 3, 2, 1)
        ),
        "base_dilation": lambda x: lax.reduce_window(
            x, 0.0, lax.add, (1, 3, 3, 1), (1, 1, 1, 1), "VALID", base_dilation=(1, 2, 3, 1)
        ),
    },
)
def test_reduce_window_matches_jax(function):
    assert_matches_jax(function)


@parametrize_by_name(
    ("kernel_shape", "params"),
    {
        "channels_first": ((5, 7, 3, 2), {"dimension_numbers": ("NCHW", "OIHW", "NCHW")}),
        "mixed_layouts": ((4, 3, 5, 2), {"dimension_numbers": ("NHWC", "IWOH", "WCNH")}),
        "negative_padding": ((3, 3, 4, 5), {"padding": ((-1, 2), (1, -2))}),
        "all_dilations": (
            (3, 2, 2, 6),
            {
                "strides": (3, 2),
                "padding": ((6, -1), (0, 5)),
                "lhs_dilation": (2, 3),
                "rhs_dilation": (2, 1),
                "feature_group_count": 2,
            },
        ),
    },
)
def test_convolution_matches_jax(kernel_shape, params):
    assert_matches_jax(lambda x: apply_convolution(x, kernel_shape, **params))


@parametrize_by_name(
    ("function", "message"),
    {
        "primitive": (jnp.sort, "the primitive sort"),
        "batch_groups": (
            lambda x: apply_convolution(x, (3, 3, 4, 2), batch_group_count=2),
            "batch_group_count=2",
        ),
        "dilated_sum": (
            lambda x: lax.reduce_window(
                x, 0.0, lax.add, (1, 2, 2, 1), (1, 1, 1, 1), "VALID", window_dilation=(1, 2, 2, 1)
            ),
            r"window_dilation=\(1, 2, 2, 1\)",
        ),
        "four_pooled_axes": (
            lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 2, 2, 2), (1, 1, 1, 1), "VALID"),
            "more than 3 axes",
        ),
        "oversized_window": (lambda x: nn.max_pool(x, (8, 8)), "exceed the padded input"),
        "integer_pooling": (
            lambda x: lax.reduce_window(x.astype(int), 0, lax.add, (1, 2, 2, 1), (1,) * 4, "VALID"),
            "reduce_window_sum of dtype int32",
        ),
        "reverse_scan": (
            lambda x: lax.scan(lambda sums, row: (2 * sums + row, None), x[0], x, reverse=True)[0],
            "reverse=True",
        ),
        "cond": (lambda x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x), "selected at run time"),
        "round_away_from_zero": (lax.round, "AWAY_FROM_ZERO"),
        "bitwise_and": (lambda x: x.astype(int) & 3, "bitwise and of dtype int32"),
    },
)
def test_unsupported_operation_is_rejected(function, message):
    with pytest.raises(InputError, match=f"ONNX export does not support .*{message}"):
        convert_function(function)
