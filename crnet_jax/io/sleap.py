"""Access to sleap-io, the optional library that reads and writes SLEAP's files."""

from types import ModuleType

from crnet_jax.errors import InputError


def import_sleap_io() -> ModuleType:
    """Return the `sleap_io` module. Raise `InputError` if it is not installed."""
    try:
        import sleap_io
    except ImportError as error:
        raise InputError("SLEAP's .slp files need sleap-io: run `pip install sleap-io`") from error
    return sleap_io
