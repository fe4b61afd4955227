"""Records a JAX trace of a few training steps."""

import tempfile
from pathlib import Path

import jax

from crnet_jax.io.files import AnyPath, write_atomically
from crnet_jax.log import logger

_WARMUP_STEP_COUNT = 5  # not traced, because the loader's buffers are still filling
_TRACED_STEP_COUNT = 5


class Profiler:
    """Traces a few steps after a warm-up. A short run has less warm-up, or none.

    Args:
        log_directory: TensorBoard's log directory, which receives the trace.
        step: the number of steps already taken.
        last_step: the step at which training stops.
    """

    def __init__(self, log_directory: AnyPath, step: int, last_step: int) -> None:
        self._log_directory = log_directory
        self._end_step = min(step + _WARMUP_STEP_COUNT + _TRACED_STEP_COUNT, last_step)
        self._start_step = max(self._end_step - _TRACED_STEP_COUNT, step)
        self._trace_directory: tempfile.TemporaryDirectory[str] | None = None

    def update_trace(self, step: int, state: object) -> None:
        """Start or stop the trace if that is due after `step` steps, once `state` is computed."""
        if step not in (self._start_step, self._end_step):
            return
        jax.block_until_ready(state)
        if step == self._end_step:
            self.close()
        else:
            self._trace_directory = tempfile.TemporaryDirectory()  # JAX needs a local directory
            jax.profiler.start_trace(self._trace_directory.name)

    def close(self) -> None:
        """Stop the trace, if one is active, and copy it to the log directory."""
        if self._trace_directory is None:
            return
        trace_directory = self._trace_directory
        self._trace_directory = None
        with trace_directory as directory:
            jax.profiler.stop_trace()
            for path in filter(Path.is_file, Path(directory).rglob("*")):
                relative_path = str(path.relative_to(directory))
                write_atomically(self._log_directory / relative_path, path.read_bytes())
        profile_directory = self._log_directory / "plugins/profile"
        logger.info(f"wrote a trace from step {self._start_step + 1} to {profile_directory}")
