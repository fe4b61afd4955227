"""Batches the network inputs of many images by shape, and returns their results in order."""

import operator
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from crnet_jax import runtime

_MEMORY_HINT = "reduce the batch size, the input size or the largest scale"


class NetworkInput(NamedTuple):
    """A letterboxed image or a crop. In a batch, each array has a leading axis."""

    pixels: Any  # (H, W, 3): RGB in [0, 255]
    content_size: Any  # (2,) float32: the height and width without padding


class InferenceRequest[Result](NamedTuple):
    """The work for one image."""

    inputs: list[NetworkInput]
    """One for each tile or box, all of the same shape."""
    postprocess: Callable[[list[Any]], Result]
    """Combines the network's outputs for `inputs` into the image's poses or boxes."""


class _PendingRequest(NamedTuple):
    request_index: int
    postprocess: Callable[[list[Any]], Any]
    input_count: int
    results: list[Any]


_Batch = list[tuple[_PendingRequest, NetworkInput]]


def compile_batch_function(
    function: Callable[[Any, NetworkInput], Any], mesh: Mesh
) -> jax.stages.Wrapped:
    """Jit `function(weights, batch)`, with each device of `mesh` on its own shard of the batch."""
    replicated_spec = runtime.get_replicated_sharding(mesh).spec
    batch_spec = runtime.get_batch_sharding(mesh).spec
    sharded_function = jax.shard_map(
        function,
        mesh=mesh,
        in_specs=(replicated_spec, batch_spec),
        out_specs=batch_spec,
        check_vma=False,
    )
    return jax.jit(sharded_function)


def run_requests[Result](
    requests: Iterable[tuple[int, InferenceRequest[Result]]],
    dispatch: Callable[[NetworkInput], Any],
    batch_size: int,
    max_pending: int,
) -> Iterator[tuple[int, Result]]:
    """Yield each request's index with its result, in the order of `requests`.

    Args:
        requests: each request with its index.
        dispatch: starts the computation of one batch of inputs, and returns a pytree of arrays
            with one row for each input.
        batch_size: the size of every batch. An incomplete one is padded.
        max_pending: how many later requests an input waits for, to fill a batch of its shape.
    """
    pending: deque[_PendingRequest] = deque()
    open_batches: dict[tuple[int, ...], _Batch] = defaultdict(list)
    # One batch stays in flight, so that the device computes while the host handles the previous.
    in_flight: deque[tuple[_Batch, Any]] = deque()

    def dispatch_batch(shape: tuple[int, ...]) -> None:
        batch = open_batches.pop(shape)
        inputs = [network_input for _, network_input in batch]
        inputs += [inputs[-1]] * (batch_size - len(inputs))
        stacked = NetworkInput(*map(np.stack, zip(*inputs, strict=True)))
        with runtime.translate_oom_errors(_MEMORY_HINT):
            in_flight.append((batch, dispatch(stacked)))
        if len(in_flight) > 1:
            _collect_results(*in_flight.popleft())

    def find_open_batch(oldest: _PendingRequest) -> tuple[int, ...] | None:
        """Return the shape of the incomplete batch that starts with an input of `oldest`."""
        for shape, [(first_request, _), *_] in open_batches.items():
            if first_request is oldest:
                return shape
        return None

    def yield_finished_results(pending_limit: int) -> Iterator[tuple[int, Result]]:
        while pending:
            oldest = pending[0]
            if len(oldest.results) == oldest.input_count:
                pending.popleft()
                yield oldest.request_index, oldest.postprocess(oldest.results)
            elif len(pending) <= pending_limit:
                return
            elif shape := find_open_batch(oldest):
                dispatch_batch(shape)
            else:
                _collect_results(*in_flight.popleft())

    for index, request in requests:
        pending.append(_PendingRequest(index, request.postprocess, len(request.inputs), []))
        for network_input in request.inputs:
            shape = network_input.pixels.shape
            open_batches[shape].append((pending[-1], network_input))
            if len(open_batches[shape]) == batch_size:
                dispatch_batch(shape)
        yield from yield_finished_results(max_pending)
    yield from yield_finished_results(0)


def _collect_results(batch: _Batch, device_results: Any) -> None:
    with runtime.translate_oom_errors(_MEMORY_HINT):
        results = jax.device_get(device_results)
    for row, (request, _) in enumerate(batch):
        request.results.append(jax.tree.map(operator.itemgetter(row), results))
