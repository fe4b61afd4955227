"""A small evaluation dataset for the stored bottom-up model."""

import json

from PIL import Image

from input_pipeline.synthetic.stick_figures import get_annotation_path
from tests.helpers.support import write_json_file


def write_mixed_shape_dataset(figures_directory, output_directory):
    """Copy five test images, crop two of them to another shape, and return the annotation file."""
    content = json.loads(get_annotation_path(figures_directory, "test").read_text())
    content["images"] = content["images"][:5]
    content["annotations"] = [a for a in content["annotations"] if a["image_id"] < 5]
    for entry in content["images"]:
        entry["height"] = 224 if entry["id"] % 2 else 256
        with Image.open(figures_directory / "test" / entry["file_name"]) as image:
            image.crop((0, 0, 256, entry["height"])).save(output_directory / entry["file_name"])
    return write_json_file(output_directory / "labels.json", content)
