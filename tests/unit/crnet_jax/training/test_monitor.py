import numpy as np
import pytest

from crnet_jax import InputError
from crnet_jax.progress import ProgressBar
from crnet_jax.training.monitor import MAX_CONSECUTIVE_SKIPS, MetricMonitor


def test_skipped_steps_are_logged_and_too_many_consecutive_ones_stop_the_run(capsys):
    skips_below_limit = [False] * (MAX_CONSECUTIVE_SKIPS - 1)
    monitor = MetricMonitor(lambda *_: None, ProgressBar("step", 100), log_interval=5, batch_size=1)
    for step, is_finite in enumerate([*skips_below_limit, True, *skips_below_limit], start=1):
        monitor.record_step(step, {"finite": is_finite, "loss": 1.0})
    monitor.flush()
    assert "step 3: skipped" in capsys.readouterr().err
    monitor.record_step(40, {"finite": False, "loss": np.inf})
    with pytest.raises(InputError, match="20 steps in a row were not finite"):
        monitor.flush()
