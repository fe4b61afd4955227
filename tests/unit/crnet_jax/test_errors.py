"""The formatting of other libraries' errors."""

from crnet_jax.errors import summarize_error


def test_summary_keeps_the_cause_before_a_long_tensorstore_spec():
    cause = 'Error opening "zarr" driver: Failed to write 75 bytes to file 4: File too large'
    error = ValueError(f"{cause} [tensorstore_spec='{'x' * 500}'] [os_error_code='27']")
    assert summarize_error(error) == cause
