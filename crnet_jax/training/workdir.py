"""Opens a run's directory, and writes its checkpoints, logs and models."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import numpy as np

from crnet_jax.config import ModelConfig
from crnet_jax.errors import InputError, check_input, summarize_error
from crnet_jax.evaluation import Scores, get_primary_metric
from crnet_jax.io import model_io
from crnet_jax.io.files import AnyPath, remove_partial_files
from crnet_jax.io.model_io import BEST_DIRECTORY, LAST_DIRECTORY, Provenance
from crnet_jax.training.checkpoints import CheckpointStore, has_checkpoint
from crnet_jax.training.event_log import EventLog
from crnet_jax.training.run_settings import (
    RUN_FILE,
    SNAPSHOTS_DIRECTORY,
    check_settings_unchanged,
    read_settings,
    upgrade_format_version,
    write_settings,
)
from crnet_jax.training.step import TrainState
from crnet_jax.training.workdir_lock import lock_workdir

_CHECKPOINTS_DIRECTORY = "checkpoints"


class ValidationResult(NamedTuple):
    """The result of validating one step's weights."""

    scores: Scores
    """The evaluator's scores, followed by any pixel errors."""
    config: ModelConfig
    """The config that the scores were computed with."""
    pixel_error: float | None = None
    """Ranks models instead of the primary score, if it is set."""
    images: Sequence[np.ndarray] = ()
    """A few validation images, RGB uint8 (H, W, 3), with the predicted poses drawn."""

    def to_provenance(self, step: int | None = None) -> Provenance:
        """Return the metadata to store with the model of `step`."""
        return Provenance(step, get_primary_metric(self.scores), self.pixel_error)


def read_resumable_settings(path: AnyPath) -> dict[str, Any] | None:
    """Return the settings of the run in `path`, or None if it has no checkpoint to resume from."""
    if not has_checkpoint(path / _CHECKPOINTS_DIRECTORY):
        return None
    return read_settings(path)


class Workdir:
    """A locked workdir, from `open_workdir`.

    One background thread performs all writes, in order, while training continues. The arrays of
    each `TrainState` must therefore be NumPy arrays.

    Args:
        path: the run's directory.
        config: the config of exported models that were not validated.
        keep_count: the number of the latest checkpoints to keep.
        check_lock: called before each write. It raises if another process has taken the lock.
    """

    def __init__(
        self, path: AnyPath, config: ModelConfig, keep_count: int, check_lock: Callable[[], None]
    ) -> None:
        self.path = path
        self.log_directory = path / "logs"
        self._config = config
        self._check_lock = check_lock
        self._checkpoints = CheckpointStore(path / _CHECKPOINTS_DIRECTORY, keep_count)
        self._event_log: EventLog | None = None
        self._first_log_step = 1
        self._write_error: InputError | None = None
        self._executor = ThreadPoolExecutor(1, "workdir")
        self._pending_writes: deque[Future[None]] = deque()
        self._best_provenance = model_io.read_provenance(path / BEST_DIRECTORY)

    def restore_state(self, initial_state: TrainState) -> TrainState:
        """Return the latest readable state, or `initial_state` in a new run.

        Raises:
            InputError: if there are checkpoints, and none can be read.
        """
        state = self._checkpoints.restore(initial_state)
        self._first_log_step = int(state.step) + 1
        return state

    def get_exported_step(self) -> int:
        """Return the step of the last exported model, or 0 if there is none."""
        return model_io.read_provenance(self.path / LAST_DIRECTORY).step or 0

    def save_checkpoint(self, state: TrainState) -> None:
        """Wait for earlier writes, then queue a checkpoint of `state` unless its step has one."""
        self.wait_for_writes()  # otherwise, with a slow disk, states would accumulate in memory
        if int(state.step) > self._checkpoints.latest_step:
            self._submit_write(lambda: self._get_event_log().flush())
            self._submit_write(lambda: self._checkpoints.save(state))

    def export_models(
        self, state: TrainState, validation: ValidationResult | None, is_snapshot: bool
    ) -> None:
        """Queue the export of `state` to `last`, and to `best` and `snapshots` if they apply.

        Args:
            state: the weights to export.
            validation: their result, if any. They replace `best` if it is at least as good.
            is_snapshot: whether to keep a copy in `snapshots/STEP`.
        """
        config = validation.config if validation else self._config
        step = int(state.step)
        provenance = validation.to_provenance(step) if validation else Provenance(step)
        directory_names = []
        if is_snapshot:
            directory_names.append(f"{SNAPSHOTS_DIRECTORY}/{step}")
        if validation and self._is_new_best(provenance):
            self._best_provenance = provenance
            directory_names.append(BEST_DIRECTORY)
        # Written last, so that its step shows that the export of all models is complete.
        directory_names.append(LAST_DIRECTORY)

        def write_models() -> None:
            for name in directory_names:
                model_io.save_model(self.path / name, config, state.variables, provenance)

        self._submit_write(write_models)

    def log_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        """Queue `scalars`, by name, for TensorBoard."""
        self._submit_write(lambda: self._get_event_log().add_scalars(step, scalars))

    def log_images(self, step: int, images: Mapping[str, np.ndarray]) -> None:
        """Queue RGB uint8 `images` (H, W, 3), by name, for TensorBoard."""
        self._submit_write(lambda: self._get_event_log().add_images(step, images))

    def check_writes(self) -> None:
        """Raise `InputError` if a completed write has failed. This does not block."""
        while self._pending_writes and self._pending_writes[0].done():
            self._pending_writes.popleft().result()

    def wait_for_writes(self) -> None:
        """Block until all queued writes are complete, and raise `InputError` if one failed."""
        while self._pending_writes:
            self._pending_writes.popleft().result()

    def close(self) -> None:
        """Finish the queued writes, and close the checkpoint store and the event file."""
        self._executor.shutdown()
        with _translate_write_errors(self.path):
            self._checkpoints.close()
            if self._event_log:
                self._event_log.close()

    def _is_new_best(self, provenance: Provenance) -> bool:
        best = self._best_provenance
        # Releases up to 0.5 stored an AP of 0 for labels without a scale, instead of a pixel error.
        is_other_metric = (provenance.validation_ap is None) != (best.validation_ap is None)
        return is_other_metric or provenance.rank >= best.rank

    def _get_event_log(self) -> EventLog:
        if self._event_log is None:
            self._event_log = EventLog(self.log_directory, self._first_log_step)
        return self._event_log

    def _submit_write(self, write: Callable[[], None]) -> None:
        def run_write() -> None:
            # No write follows a failed one, so that no model is newer than the checkpoints.
            if self._write_error:
                raise self._write_error
            try:
                with _translate_write_errors(self.path):
                    self._check_lock()
                    write()
            except InputError as error:
                self._write_error = error
                raise

        self._pending_writes.append(self._executor.submit(run_write))


@contextmanager
def open_workdir(
    path: AnyPath,
    config: ModelConfig,
    settings: dict[str, Any],
    defaults: dict[str, Any],
    keep_count: int,
    is_resuming: bool,
) -> Iterator[Workdir]:
    """Create or reopen the workdir `path`, and lock it for one run.

    Args:
        path: the run's directory, on disk or in a bucket.
        config: the config of exported models that were not validated.
        settings: everything that determines the weights. A resumed run must have the same.
        defaults: the values to assume for settings that an earlier release did not store.
        keep_count: the number of the latest checkpoints to keep.
        is_resuming: whether `path` had a checkpoint when the run chose its initial weights.

    Yields:
        The workdir. Its writes are complete when the block exits.

    Raises:
        InputError: if `path` is locked, cannot be written, or contains another run or model.
    """
    _check_workdir_path(path)
    with ExitStack() as stack:
        with _translate_write_errors(path):
            path.mkdir(parents=True, exist_ok=True)
            check_lock = stack.enter_context(lock_workdir(path))
            if (stored := read_resumable_settings(path)) is not None:
                check_settings_unchanged(path, stored, settings, defaults)
                upgrade_format_version(path)
            else:
                check_input(
                    not is_resuming and not _has_exported_model(path),
                    f"{path} contains a trained model but no checkpoint to resume from; "
                    "choose another --workdir",
                )
                write_settings(path, settings)
            for directory in (path, path / BEST_DIRECTORY, path / LAST_DIRECTORY):
                remove_partial_files(directory)
            workdir = stack.enter_context(closing(Workdir(path, config, keep_count, check_lock)))
        yield workdir
        workdir.wait_for_writes()


def _check_workdir_path(path: AnyPath) -> None:
    """Raise `InputError` if a run in `path` would overwrite files that no run has written."""
    check_input(not path.exists() or path.is_dir(), f"{path}: a workdir must be a directory")
    if (path / RUN_FILE).exists():
        return
    for name in (model_io.WEIGHTS_FILE, BEST_DIRECTORY, LAST_DIRECTORY, _CHECKPOINTS_DIRECTORY):
        check_input(
            not (path / name).exists(),
            f"{path} contains {name} but is not a training run; choose another --workdir",
        )


def _has_exported_model(path: AnyPath) -> bool:
    return any(model_io.has_model(path / name) for name in (BEST_DIRECTORY, LAST_DIRECTORY))


@contextmanager
def _translate_write_errors(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # orbax, TensorStore and Google's clients share no base class
        raise InputError(
            f"{path} cannot be written: {summarize_error(error)}\nOnce it is writable and has free "
            "space, the same command resumes from the last complete checkpoint"
        ) from error
