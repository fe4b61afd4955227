import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from crnet_jax.inference.batching import InferenceRequest, NetworkInput, run_requests
from crnet_jax.models.interface import PoseArrays


@given(
    st.lists(st.tuples(st.integers(1, 3), st.integers(0, 5)), max_size=40),
    st.integers(1, 4),
    st.integers(1, 10),
)
def test_results_are_complete_ordered_and_within_max_pending(
    request_sizes, batch_size, max_pending
):
    """Each request has an input length and an input count. Each input is filled with its ID."""
    expected = [
        [10 * index + offset for offset in range(input_count)]
        for index, (_, input_count) in enumerate(request_sizes)
    ]
    consumed_indices = []

    def get_input_ids(results):
        return [int(result.scores) for result in results]

    def generate_requests():
        for index, (length, _) in enumerate(request_sizes):
            consumed_indices.append(index)
            inputs = [NetworkInput(np.full(length, value), np.ones(2)) for value in expected[index]]
            yield index, InferenceRequest(inputs, get_input_ids)

    def dispatch_batch(batch):
        assert len(batch.pixels) == batch_size
        input_ids = batch.pixels[:, 0]
        return PoseArrays(input_ids, input_ids, input_ids)

    actual = []
    for index, ids in run_requests(generate_requests(), dispatch_batch, batch_size, max_pending):
        assert len(consumed_indices) - 1 - index <= max_pending
        actual.append(ids)
    assert actual == expected
