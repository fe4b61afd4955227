"""A run's orbax checkpoints. They hold NumPy arrays, so a run can resume on any devices."""

import itertools
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import orbax.checkpoint as ocp

from crnet_jax.errors import InputError, check_input, summarize_error
from crnet_jax.io.files import AnyPath
from crnet_jax.log import logger
from crnet_jax.models.variables import compute_checksum
from crnet_jax.training.checkpoint_handler import create_local_handler
from crnet_jax.training.run_settings import FORMAT_VERSION
from crnet_jax.training.state_migration import create_version_1_template, migrate_version_1_state
from crnet_jax.training.step import TrainState


def has_checkpoint(directory: AnyPath) -> bool:
    """Return whether `directory` contains a finalized checkpoint.

    In a bucket, a checkpoint has its final name while it is still being written.
    """
    return directory.exists() and any(
        entry.name.isdigit() and ocp.utils.is_checkpoint_finalized(entry)
        for entry in directory.iterdir()
    )


@contextmanager
def _suppress_orbax_tracebacks() -> Iterator[None]:
    """Hide duplicates of a raised error: orbax also logs it, and each pending array prints it."""
    previous_hook = sys.unraisablehook
    absl_logger = logging.getLogger("absl")

    def is_below_error_level(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    def report_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    sys.unraisablehook = report_unraisable
    absl_logger.addFilter(is_below_error_level)
    yield
    # Not in a `finally`: after an error, pending arrays still print when they are collected.
    sys.unraisablehook = previous_hook
    absl_logger.removeFilter(is_below_error_level)


class CheckpointStore:
    """Saves and restores `TrainState`. Every call blocks, and involves no other process.

    Args:
        directory: has one subdirectory for each checkpoint, named after its step.
        keep_count: the number of the latest checkpoints to keep.
    """

    def __init__(self, directory: AnyPath, keep_count: int) -> None:
        self._directory = directory
        self._keep_count = keep_count
        process_index = ocp.multihost.process_index()
        single_process = ocp.options.MultiprocessingOptions(process_index, {process_index})
        options = ocp.CheckpointManagerOptions(
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,  # `Workdir` already saves on a background thread
            lightweight_initialize=True,
            multiprocessing_options=single_process,
        )
        absolute_directory = directory.resolve() if isinstance(directory, Path) else directory
        self._manager = ocp.CheckpointManager(
            absolute_directory, options=options, item_handlers=create_local_handler(single_process)
        )

    def close(self) -> None:
        """Release the resources of orbax's checkpoint manager."""
        self._manager.close()

    @property
    def latest_step(self) -> int:
        """The step of the latest checkpoint, or 0 if there is none."""
        return self._manager.latest_step() or 0

    @_suppress_orbax_tracebacks()
    def save(self, state: TrainState) -> None:
        """Write `state`, check that the checkpoint has arrays, and only then delete older ones.

        Raises:
            OSError: if orbax wrote no arrays.
        """
        step = int(state.step)
        metadata = {"format_version": FORMAT_VERSION, "crc32": compute_checksum(state)}
        args = ocp.args.PyTreeSave(state)
        self._manager.save(step, args=args, force=True, custom_metadata=metadata)
        if not ocp.type_handlers.is_ocdbt_checkpoint(self._manager.directory / f"{step}/default"):
            self._manager.delete(step)
            raise OSError(f"the checkpoint of step {step} contained no arrays")
        for old_step in sorted(self._manager.all_steps())[: -self._keep_count]:
            self._manager.delete(old_step)

    def restore(self, initial_state: TrainState) -> TrainState:
        """Return the latest readable state, or `initial_state` if there is no checkpoint.

        Later checkpoints that cannot be read are moved to `damaged-STEP-N`, beside the directory.

        Raises:
            InputError: if there are checkpoints, and none can be read.
        """
        errors_by_step: dict[int, str] = {}
        for step in sorted(self._manager.all_steps(), reverse=True):
            try:
                state = self._read_checkpoint(step, initial_state)
            except Exception as error:  # orbax raises many types, including bare Exception
                path = self._directory / str(step)
                errors_by_step[step] = f"{path} cannot be read: {summarize_error(error)}"
                continue
            # This read shows that the disk or bucket works, so the later checkpoints are corrupt.
            for corrupt_step, message in errors_by_step.items():
                new_path = self._quarantine_checkpoint(corrupt_step)
                logger.warning(f"{message}\nmoved it to {new_path}; falling back to step {step}")
            return state
        if errors_by_step:
            raise InputError("\n  ".join(["no checkpoint is readable", *errors_by_step.values()]))
        return initial_state

    @_suppress_orbax_tracebacks()
    def _read_checkpoint(self, step: int, template: TrainState) -> TrainState:
        metadata = self._manager.metadata(step).custom_metadata or {}
        stored_checksum = metadata.get("crc32")
        if metadata.get("format_version", 1) == 1:
            state = self._read_arrays(step, create_version_1_template(template), stored_checksum)
            return migrate_version_1_state(state, template)
        return self._read_arrays(step, template, stored_checksum)

    def _read_arrays(
        self, step: int, template: TrainState, stored_checksum: int | None
    ) -> TrainState:
        restore_args = ocp.checkpoint_utils.construct_restore_args(template)
        state = self._manager.restore(step, args=ocp.args.PyTreeRestore(template, restore_args))
        checksum = compute_checksum(state)
        check_input(
            stored_checksum in (None, checksum),
            f"its arrays have the checksum {checksum}, expected {stored_checksum}",
        )
        return state

    def _quarantine_checkpoint(self, step: int) -> AnyPath:
        """Move the checkpoint of `step` out of the directory, and return its new path."""
        names = (f"damaged-{step}-{number}" for number in itertools.count(1))
        paths = (self._directory.parent / name for name in names)
        new_path = next(path for path in paths if not path.exists())
        (self._directory / str(step)).rename(new_path)
        self._manager.reload()
        return new_path
