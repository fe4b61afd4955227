"""An orbax handler with which any one process can write a checkpoint of NumPy arrays."""

import asyncio
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore


class _LocalNumpyHandler(ocp.type_handlers.NumpyHandler):
    """Writes on the calling process. The base class writes only if `jax.process_index()` is 0.

    On a TPU pod that index follows the device topology, so it can differ from the coordinator's
    process id, which selects the process that owns the workdir.
    """

    async def serialize(
        self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None
    ) -> list[Any]:
        await asyncio.gather(*map(_write_array, values, infos, strict=True))
        return []


async def _write_array(array: np.ndarray, info: Any) -> None:
    await info.await_path_creation()
    spec = ocp.type_handlers.get_json_tspec_write(
        info,
        use_ocdbt=True,
        global_shape=array.shape,
        local_shape=array.shape,
        dtype=array.dtype,
        process_index=0,  # names the subdirectory of the only writer
    )
    store = await tensorstore.open(spec, create=True, open=True, context=info.ts_context)
    await store.write(array)


def create_local_handler(options: ocp.options.MultiprocessingOptions) -> ocp.CheckpointHandler:
    """Return a handler for a tree of NumPy arrays, in orbax's standard format."""
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _LocalNumpyHandler()),
        (jax.Array, ocp.type_handlers.get_type_handler(jax.Array)),  # in older checkpoints
    )
    return ocp.PyTreeCheckpointHandler(
        multiprocessing_options=options, type_handler_registry=registry
    )
