"""Commands for very small training runs, and readers of a workdir's files."""

import io
import json
import shutil
import struct
from collections import defaultdict

import numpy as np
import orbax.checkpoint as ocp
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

from tests.helpers.support import ROOT, TINY_FLAGS, TINY_NETWORK_FLAGS

# A TFRecord is an 8-byte length and its 4-byte CRC, then the data and its 4-byte CRC.
_RECORD_HEADER_BYTES = 12
_RECORD_FOOTER_BYTES = 4


def get_small_run_command(data, workdir, *flags):
    """Return the command for 300 steps of a plain HRNet, which take a few milliseconds each.

    The run has no validation unless `flags` contains `--every.validate`.
    """
    command = [
        *("train", "coco_hrnet_w32", "--data", data, "--workdir", workdir, *TINY_NETWORK_FLAGS),
        *("--input-size", 32, "--batch-size", 4, "--init", "none", "--steps", 300, *flags),
    ]
    if "--every.validate" not in flags:
        command += ["--val-data", "none"]
    return command


def get_six_step_flags(data, workdir, *flags):
    """Return the flags for six steps of a tiny network, with a learning rate drop after four."""
    return ["--data", data, "--workdir", workdir, *TINY_FLAGS, "--steps", 6, *flags]


def copy_format_1_run(output_directory):
    """Copy tests/formats/v1, a run at step 2 of 3, and return the command that resumes the copy."""
    shutil.copytree(ROOT / "tests" / "formats" / "v1", output_directory, dirs_exist_ok=True)
    command = json.loads((output_directory / "expected.json").read_text())["command"]
    data, workdir = output_directory / "labels.json", output_directory / "run"
    return [*command, "--data", data, "--workdir", workdir]


def read_weight_bytes(workdir):
    """Return the content of the last model's weights file."""
    return (workdir / "last" / "model.safetensors").read_bytes()


def list_checkpoint_steps(workdir):
    """Return the steps of the complete checkpoints, in ascending order."""
    names = [path.name for path in (workdir / "checkpoints").iterdir()]
    return sorted(int(name) for name in names if name.isdigit())


def read_checkpoint(workdir, step):
    """Return the checkpoint of `step` as nested dictionaries of arrays."""
    with ocp.StandardCheckpointer() as reader:
        return reader.restore(workdir / "checkpoints" / str(step) / "default")


def read_logged_scalars(workdir):
    """Return the scalars in the TensorBoard logs, as `{tag: {step: value}}`."""
    scalars = defaultdict(dict)
    for step, value in _read_summary_values(workdir):
        if value.HasField("simple_value"):
            scalars[value.tag][step] = value.simple_value
    return dict(scalars)


def read_logged_images(workdir):
    """Return the images in the TensorBoard logs, as `{tag: {step: (H, W, 3) uint8 array}}`."""
    images = defaultdict(dict)
    for step, value in _read_summary_values(workdir):
        if value.HasField("image"):
            with Image.open(io.BytesIO(value.image.encoded_image_string)) as image:
                assert image.size == (value.image.width, value.image.height)
                images[value.tag][step] = np.asarray(image)
    return dict(images)


def _read_summary_values(workdir):
    """Yield (step, `Summary.Value`) from the TFRecords of every event file."""
    for path in sorted((workdir / "logs").glob("events*")):
        content = path.read_bytes()
        offset = 0
        while offset < len(content):
            (length,) = struct.unpack_from("<Q", content, offset)
            start = offset + _RECORD_HEADER_BYTES
            event = Event.FromString(content[start : start + length])
            offset = start + length + _RECORD_FOOTER_BYTES
            for value in event.summary.value:
                yield event.step, value
