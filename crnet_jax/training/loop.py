"""The training loop, which all processes run in lockstep."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh

from crnet_jax import distributed, runtime
from crnet_jax.errors import TrainingInterrupted
from crnet_jax.log import logger
from crnet_jax.models.interface import Variables
from crnet_jax.progress import ProgressBar
from crnet_jax.training.batch_layout import BatchLayout
from crnet_jax.training.callbacks import Callback, CallbackList
from crnet_jax.training.config import IntervalConfig
from crnet_jax.training.interrupts import defer_interrupts
from crnet_jax.training.monitor import MetricMonitor
from crnet_jax.training.prefetch import DevicePrefetcher
from crnet_jax.training.profiling import Profiler
from crnet_jax.training.schedule import Schedule
from crnet_jax.training.step import LossFunction, TrainState, TrainStep, create_train_state
from crnet_jax.training.workdir import ValidationResult, Workdir


@dataclass(frozen=True)
class TrainingTask:
    """Everything that the loop needs to train a network."""

    initial_variables: Variables
    loss: LossFunction
    optimizer: optax.GradientTransformation
    schedule: Schedule
    step_count: int
    layout: BatchLayout
    seed: int
    load_batches: Callable[[int], Generator[Any]]
    """Given the number of steps already taken, yields this process's shard of each next batch."""
    validate: Callable[[Variables], ValidationResult | None] | None
    """All processes call it, and the primary process gets the result."""
    after_save: Callable[[], None] = lambda: None
    """All processes call it after each checkpoint."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """For `Callback.on_train_start`."""

    def create_train_step(self, mesh: Mesh | AbstractMesh) -> TrainStep:
        """Return the task's step on `mesh`, not yet compiled."""
        micro_batch_count = self.layout.micro_batches
        return TrainStep(
            self.loss, self.optimizer, self.schedule, mesh, micro_batch_count, self.seed
        )


def run_training_loop(
    task: TrainingTask,
    workdir: Workdir | None,
    intervals: IntervalConfig,
    stop_at: int | None = None,
    profile: bool = False,
    callbacks: Sequence[Callback] = (),
) -> None:
    """Train from the latest checkpoint to the last step.

    SIGINT, SIGTERM and an error in the loader or a callback, on any process, all save a checkpoint
    before they end the run.

    Args:
        task: what to train.
        workdir: the open workdir on the primary process, and None on the others.
        intervals: when to log, save and validate.
        stop_at: an earlier step to save and stop at.
        profile: whether to write a JAX trace of a few steps.
        callbacks: called on the primary process.

    Raises:
        TrainingInterrupted: after a signal.
    """
    mesh = runtime.create_data_mesh()
    state = create_train_state(task.initial_variables, task.optimizer)
    state = distributed.broadcast_arrays(workdir.restore_state(state) if workdir else state)
    step = int(state.step)
    last_step = task.step_count if stop_at is None else min(stop_at, task.step_count)
    is_exported = distributed.broadcast_from_primary(
        lambda: workdir is not None and workdir.get_exported_step() == step, bool
    )
    if step >= last_step and is_exported:
        status = "finished" if step == task.step_count else "already past --stop-at"
        logger.info(f"the run is {status}, at step {step} of {task.step_count}")
        return
    if step:
        logger.info(f"resuming from step {step}")

    callback_list = CallbackList(callbacks if workdir else ())
    callback_list.notify(lambda callback: callback.on_train_start(step, task.settings))
    if callback_list.error:
        raise callback_list.error

    def log_metrics(step: int, metrics: dict[str, float]) -> None:
        if workdir:
            workdir.log_scalars(step, metrics)
        callback_list.notify(lambda callback: callback.on_metrics(step, dict(metrics)))

    with (
        runtime.translate_oom_errors(task.layout.get_memory_hint()),
        ProgressBar("step", task.step_count, step, task.layout.batch_size) as progress_bar,
    ):
        monitor = MetricMonitor(log_metrics, progress_bar, intervals.log, task.layout.batch_size)
        saver = _Saver(task, workdir, intervals, monitor, callback_list, saved_step=step)
        try:
            if not is_exported:  # the run ended between a checkpoint and the export of its models
                saver.save_checkpoint(state)
            if step < last_step:
                state = runtime.replicate_arrays(state, mesh)
                _run_steps(task, state, last_step, mesh, saver, profile)
            elif workdir:
                workdir.wait_for_writes()  # `on_train_end` may read the exported models
        finally:
            callback_list.notify(lambda callback: callback.on_train_end(saver.saved_step))
    if callback_list.error:
        raise callback_list.error


@dataclass
class _Saver:
    """Schedules and performs a run's checkpoints, validations and model exports."""

    task: TrainingTask
    workdir: Workdir | None
    intervals: IntervalConfig
    monitor: MetricMonitor
    callbacks: CallbackList
    saved_step: int
    saved_time: float = 0

    def is_due_by_time(self) -> bool:
        """Return whether `intervals.minutes` have elapsed on the primary process.

        Only its timer counts, so that all processes save at the same step.
        """
        elapsed_seconds = time.monotonic() - self.saved_time
        return distributed.is_primary_process() and elapsed_seconds >= 60 * self.intervals.minutes

    def is_due_at_step(self, step: int) -> bool:
        return (
            step % self.intervals.checkpoint == 0
            or self._is_validation_step(step)
            or self._is_snapshot_step(step)
        )

    def save_checkpoint(self, state: TrainState, skip_validation: bool = False) -> None:
        """Save a checkpoint of `state`, validate it if that is due, and export its models.

        If `skip_validation` is true and validation is due at this step, validation and model
        export are deferred until the run resumes.
        """
        step = int(state.step)
        is_validation_step = self._is_validation_step(step)
        self.monitor.flush()
        if self.workdir or is_validation_step:
            # Copied, because on a CPU `device_get` returns views of buffers that will be donated.
            state = jax.tree.map(np.array, jax.device_get(state))
        if self.workdir:
            # Saved before validation, so that a failed validation loses no training steps.
            self.workdir.save_checkpoint(state)
        if not (skip_validation and is_validation_step):
            validation = self._run_validation(state) if is_validation_step else None
            if self.workdir:
                self.workdir.export_models(state, validation, self._is_snapshot_step(step))
        self.task.after_save()
        distributed.wait_at_barrier()
        self.saved_step = step
        self.saved_time = time.monotonic()

    def _run_validation(self, state: TrainState) -> ValidationResult | None:
        assert self.task.validate is not None
        step = int(state.step)
        validation = self.task.validate(state.variables)
        if validation and self.workdir:
            scores = validation.scores | {"pixel_error": validation.pixel_error}
            self.monitor.record_validation(step, scores)
            images = {f"validation/poses_{i}": image for i, image in enumerate(validation.images)}
            self.workdir.log_images(step, images)
            self.callbacks.notify(lambda callback: callback.on_images(step, images))
        return validation

    def _is_validation_step(self, step: int) -> bool:
        is_due = step % self.intervals.validate == 0 or step == self.task.step_count
        return is_due and self.task.validate is not None

    def _is_snapshot_step(self, step: int) -> bool:
        return self.intervals.snapshot is not None and step % self.intervals.snapshot == 0


def _run_steps(
    task: TrainingTask, state: TrainState, last_step: int, mesh: Mesh, saver: _Saver, profile: bool
) -> None:
    step = int(state.step)
    workdir, monitor = saver.workdir, saver.monitor
    loader_error: Exception | None = None

    def get_local_control_flags() -> tuple[bool, bool, float]:
        """Return whether to stop, whether a save is due by time, and the seconds of input wait."""
        input_wait_seconds = prefetcher.input_wait_seconds
        prefetcher.input_wait_seconds = 0
        has_failed = loader_error is not None or saver.callbacks.error is not None
        return is_interrupted() or has_failed, saver.is_due_by_time(), input_wait_seconds

    with ExitStack() as stack:
        batches = task.load_batches(step)
        prefetcher = stack.enter_context(DevicePrefetcher(batches, last_step - step, mesh))
        next_batch = prefetcher.get_next_batch(
            are_devices_idle=lambda: False, should_cancel=lambda: False
        )
        train_step = task.create_train_step(mesh)
        logger.info("compiling the training step, unless it is in the compilation cache")
        device_bytes = train_step.compile(state, next_batch)
        logger.info(f"XLA plans {device_bytes / 1e6:,.0f} MB on each device")
        profiler = None
        if profile and workdir:
            profiler = Profiler(workdir.log_directory, step, last_step)
            stack.callback(profiler.close)
            profiler.update_trace(step, state)
        is_interrupted = stack.enter_context(defer_interrupts())
        distributed.wait_at_barrier()
        monitor.flush()  # resets its timer
        saver.saved_time = time.monotonic()

        should_stop = 0.0  # the control flags are exchanged as floats
        while step < last_step and not should_stop:
            # The next batch is fetched now, so that a process without one can stop the others.
            batch = next_batch
            step += 1
            try:
                if step < last_step:
                    next_batch = prefetcher.get_next_batch(
                        monitor.are_devices_idle, should_cancel=is_interrupted
                    )
            except Exception as error:
                loader_error = error
            get_global_control_flags = distributed.all_reduce_max_async(
                get_local_control_flags, mesh
            )
            with jax.profiler.StepTraceAnnotation("train", step_num=step):
                state, metrics = train_step(state, batch)
            should_stop, is_due_by_time, input_wait_seconds = get_global_control_flags()
            monitor.record_step(step, metrics, input_wait_seconds)
            if profiler:
                profiler.update_trace(step, state)
            if workdir:
                workdir.check_writes()
            if should_stop or is_due_by_time or step == last_step or saver.is_due_at_step(step):
                saver.save_checkpoint(state, skip_validation=bool(should_stop) and step < last_step)

        if workdir:
            workdir.wait_for_writes()
        distributed.wait_at_barrier()
        if step < last_step:
            logger.info(f"saved step {step}; run the same command to resume")
            distributed.wait_at_barrier()
            if loader_error is not None:
                raise loader_error
            if saver.callbacks.error is not None:
                raise saver.callbacks.error
            raise TrainingInterrupted
