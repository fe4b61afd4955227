import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crnet_jax import InputError
from crnet_jax.structures.annotations import Group
from input_pipeline.dataset import Dataset
from input_pipeline.formats.instances import ImageInfo, create_annotated_images
from input_pipeline.holdout import split_holdout


def split_names(names, get_video=lambda name: None, get_groups=lambda name: (), protocol="coco"):
    image_infos = [
        ImageInfo(name, name, name, None, get_video(name), get_groups(name)) for name in names
    ]
    image_count = len(names)
    images = create_annotated_images(
        image_infos, [1] * image_count, np.ones((image_count, 1, 3)), np.ones((image_count, 4))
    )
    parts = split_holdout(Dataset("test", images, None, protocol=protocol))
    return [{image.file_name for image in part.images} for part in parts]


@given(st.sets(st.from_regex(r"([ab]/)?[xy]?[0-9]{0,2}\.png", fullmatch=True), min_size=12))
def test_split_is_a_partition_independent_of_image_order(names):
    training, held_out = split_names(sorted(names))
    assert training | held_out == names and not training & held_out
    assert 0.04 * len(names) < len(held_out) <= 0.2 * len(names) + 1
    assert split_names(random.Random(0).sample(sorted(names), len(names))) == [training, held_out]


@pytest.mark.parametrize(
    "pattern", ["cage{}/img{:03d}.png", "clip{}_{:04d}.jpg", "mouse{}_jpg.rf.{}c0ffee.jpg"]
)
def test_directories_name_prefixes_and_roboflow_variants_stay_in_one_split(pattern):
    clusters = {
        pattern.format(cluster, index): cluster for cluster in range(20) for index in range(15)
    }
    training, held_out = split_names(list(clusters))
    assert len(held_out) == 30 and not {clusters[name] for name in training} & {
        clusters[name] for name in held_out
    }


def test_annotated_videos_stay_in_one_split():
    _, held_out = split_names(
        [f"{index}.jpg" for index in range(300)], get_video=lambda name: str(int(name[:-4]) % 20)
    )
    assert len(held_out) == 30 and len({int(name[:-4]) % 20 for name in held_out}) == 2


def test_single_video_holds_out_fixed_frame_segments():
    _, held_out = split_names([f"Frame_{number}.jpg" for number in range(300)])
    numbers = sorted(int(name[6:-4]) for name in held_out)
    assert numbers == [start + offset for start in (80, 90, 290) for offset in range(10)]


def test_mpii_holds_out_350_groups():
    def get_groups(name):
        return (Group((0,), (1,), (0, 0, 0, 0), 1, row=0),) * (int(name[:-4]) % 3)

    names = [f"{number}.jpg" for number in range(4000)]
    _, held_out = split_names(
        names, lambda name: str(int(name[:-4]) // (7 if name < "3" else 1)), get_groups, "mpii"
    )
    assert sum(len(get_groups(name)) for name in held_out) == 350


def test_split_requires_two_images():
    assert sorted(map(len, split_names(["1.png", "2.png"]))) == [1, 1]
    with pytest.raises(InputError, match="--val-data none"):
        split_names(["1.png"])
