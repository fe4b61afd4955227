"""ViTPose checkpoints against transformers, with random weights."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage

import crnet_jax
from crnet_jax.inference.top_down import Crops
from crnet_jax.io.model_io import read_model
from crnet_jax.methods.base import create_method
from crnet_jax.models.interface import NetworkOutputs, PoseArrays
from crnet_jax.structures.boxes import parse_boxes
from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.weights.model_zoo import VITPOSE_REVISIONS
from tests.helpers.support import run_crnet, write_dataset
from tests.helpers.transformers_models import run_model, save_vitpose, torch, transformers

IMAGES = np.random.default_rng(0).standard_normal((2, 256, 192, 3), np.float32)
EXPERT_SETTINGS = {"num_experts": 6, "part_features": 8}
# As x, y, width and height: tall, wide, tiny, and larger than twice the crop.
BOXES = np.array(
    [[412.8, 257.6, 53, 138], [300, 500, 220, 60], [384, 372, 15, 35], [150, 130, 500, 660]]
)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vitpose")
    save_vitpose(directory, **EXPERT_SETTINGS)
    return directory


@pytest.fixture(scope="module")
def photo():
    noise = np.random.default_rng(0).uniform(size=(960, 800, 3))
    smooth = scipy.ndimage.gaussian_filter(noise, (2, 2, 0))
    return (255 * (smooth - smooth.min()) / np.ptp(smooth)).astype(np.uint8)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_heatmaps_match(estimator, model, **arguments):
    expected = run_model(model, IMAGES, **arguments).heatmaps.permute(0, 2, 3, 1)
    assert expected.std() > 0.1
    np.testing.assert_allclose(estimator.forward(IMAGES).heatmaps[0], expected, atol=1e-4)


@pytest.mark.parametrize("simple_decoder", [False, True])
@pytest.mark.parametrize(
    ("settings", "suffix", "expert_index"),
    [({}, "", 0), (EXPERT_SETTINGS, "", 0), (EXPERT_SETTINGS, ":ap10k", 3)],
)
def test_heatmaps_match_transformers(tmp_path, simple_decoder, settings, suffix, expert_index):
    model = save_vitpose(tmp_path, simple_decoder, **settings)
    estimator = crnet_jax.load(f"{tmp_path}{suffix}")
    assert_heatmaps_match(estimator, model, dataset_index=torch.full((2,), expert_index))
    assert estimator.config.skeleton == COCO


def test_decoder_reads_last_output_of_backbone(tmp_path):
    model = save_vitpose(tmp_path, True, num_hidden_layers=3, out_indices=[2])
    assert_heatmaps_match(crnet_jax.load(tmp_path), model)


def test_crops_match_processor(checkpoint, photo):
    processor = transformers.VitPoseImageProcessor()
    expected = processor(photo, boxes=[BOXES.tolist()], return_tensors="pt").pixel_values
    actual = crnet_jax.load(checkpoint).preprocess(photo, BOXES, "xywh")
    gray_level = 1 / 255 / 0.224
    np.testing.assert_allclose(actual, expected.permute(0, 2, 3, 1), atol=1.5 * gray_level)


def test_keypoints_match_processor_on_peaked_heatmaps(checkpoint, photo):
    rng = np.random.default_rng(0)
    peaks = rng.uniform([0, 0], [47, 63], (len(BOXES), 1, 1, 17, 2))
    peaks[:, 0, 0, :2] = [[0.2, 0.3], [46.9, 62.6]]
    offsets = np.stack(np.meshgrid(np.arange(48), np.arange(64)), axis=-1)[:, :, None] - peaks
    x, y = np.moveaxis(offsets, -1, 0)
    heatmaps = 0.9 * np.exp(-(x**2 + 0.7 * y**2 + 0.5 * x * y) / 8)
    heatmaps = (heatmaps + rng.normal(0, 0.01, heatmaps.shape)).astype(np.float32)

    outputs = transformers.models.vitpose.modeling_vitpose.VitPoseEstimatorOutput(
        heatmaps=torch.tensor(heatmaps).permute(0, 3, 1, 2)
    )
    processor = transformers.VitPoseImageProcessor()
    [expected] = processor.post_process_pose_estimation(outputs, boxes=[BOXES.tolist()])

    config = crnet_jax.load(checkpoint, blur_sigma=0.8, flip=False, nms_threshold=1).config
    results = create_method(config).decode(NetworkOutputs((jnp.array(heatmaps),)), None)
    crops = Crops.from_boxes(parse_boxes(BOXES, "xywh"), photo.shape[:2], config)
    poses = crops.to_poses([PoseArrays(*arrays) for arrays in zip(*results, strict=True)])
    assert len(poses) == len(BOXES)
    for row, box_index in enumerate(poses.box_indices):
        reference = expected[box_index]
        np.testing.assert_allclose(poses.keypoints[row], reference["keypoints"], atol=0.02)
        np.testing.assert_allclose(poses.keypoint_scores[row], reference["scores"], atol=1e-6)


def test_pure_function_matches_estimator(checkpoint, photo):
    estimator = crnet_jax.load(checkpoint, nms_threshold=1)
    boxes = parse_boxes(BOXES, "xywh")[:, :4]
    poses = estimator(photo, boxes)
    result = estimator.apply(estimator.variables, photo, boxes[poses.box_indices])
    # Random heatmaps have near ties, which the rounding of a crop to uint8 can reverse.
    assert np.median(np.abs(result.keypoints - poses.keypoints)) < 0.1


def test_authors_checkpoint_imports_to_same_heatmaps(tmp_path):
    model = save_vitpose(tmp_path / "hub", layer_norm_eps=1e-6)
    backbone, head = model.backbone, model.head
    modules = {
        "backbone.patch_embed.proj": backbone.embeddings.patch_embeddings.projection,
        "backbone.last_norm": backbone.layernorm,
        "keypoint_head.deconv_layers.0": head.deconv1,
        "keypoint_head.deconv_layers.1": head.batchnorm1,
        "keypoint_head.deconv_layers.3": head.deconv2,
        "keypoint_head.deconv_layers.4": head.batchnorm2,
        "keypoint_head.final_layer": head.conv,
    }
    state_dict = {"backbone.pos_embed": backbone.embeddings.position_embeddings}
    for index, block in enumerate(backbone.encoder.layer):
        prefix, attention = f"backbone.blocks.{index}", block.attention.attention
        modules[f"{prefix}.norm1"] = block.layernorm_before
        modules[f"{prefix}.norm2"] = block.layernorm_after
        modules[f"{prefix}.attn.proj"] = block.attention.output.dense
        modules[f"{prefix}.mlp"] = block.mlp
        for name in ("weight", "bias"):
            layers = attention.query, attention.key, attention.value
            state_dict[f"{prefix}.attn.qkv.{name}"] = torch.cat([getattr(x, name) for x in layers])
    for prefix, module in modules.items():
        state_dict |= module.state_dict(prefix=f"{prefix}.")
    metadata = {"config": "use_udp=True, image_size=[192, 256]"}
    torch.save({"state_dict": state_dict, "meta": metadata}, tmp_path / "vitpose.pth")

    flags = "--network.width", 32, "--network.depth", 2, "--network.attention-heads", 4
    arguments = "coco_vitpose_b", tmp_path / "vitpose.pth", "--out", tmp_path / "model"
    assert run_crnet("import", *arguments, *flags).json["keypoints"] == 17
    estimator = crnet_jax.load(tmp_path / "model")
    assert_heatmaps_match(estimator, model)
    hub_config = crnet_jax.load(tmp_path / "hub").config
    assert read_model(tmp_path / "model").config.preprocessing == hub_config.preprocessing
    assert estimator.config.decoder == hub_config.decoder


def test_finetuning_takes_network_and_udp_from_checkpoint_and_resumes(checkpoint, tmp_path):
    flags = "--data", write_dataset(tmp_path / "data"), "--workdir", tmp_path / "run"
    flags += "--init", f"{checkpoint}:ap10k", "--steps", 2, "--batch-size", 1, "--val-data", "none"
    result = run_crnet("train", "finetune_topdown", *flags, "--stop-at", 1)
    assert "backbone, transposed convolutions\n" in result.stderr
    assert run_crnet("train", "finetune_topdown", *flags).json["step"] == 2
    config, source = (crnet_jax.load(path).config for path in (tmp_path / "run", checkpoint))
    assert (config.backbone, config.preprocessing) == (source.backbone, source.preprocessing)


def test_keypoint_names_and_limbs_come_from_config(tmp_path):
    save_vitpose(tmp_path, True, label_count=3)
    names = {"0": "snout", "1": "L_Paw", "2": "R_Paw"}
    edit_json(tmp_path / "config.json", id2label=names, edges=[[0, 1], [0, 2]])
    skeleton = crnet_jax.load(tmp_path).config.skeleton
    assert skeleton.names == ("snout", "L_Paw", "R_Paw")
    assert skeleton.mirror == (0, 2, 1)
    assert skeleton.limbs == ((0, 1), (0, 2))


def test_published_name_downloads_its_pinned_revision(checkpoint, monkeypatch, tmp_path):
    requests = []

    def download(repository, file_name, revision):
        requests.append((repository, file_name, revision))
        return str(tmp_path / revision / file_name)

    revision = VITPOSE_REVISIONS["vitpose-plus-small"]
    (tmp_path / revision).symlink_to(checkpoint)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert run_crnet("info", "vitpose-plus-small").json["keypoints"] == 17
    assert "model.safetensors" not in [file_name for _, file_name, _ in requests]
    assert crnet_jax.load("vitpose-plus-small").config == crnet_jax.load(checkpoint).config
    sources = {(repository, revision) for repository, _, revision in requests}
    assert sources == {("usyd-community/vitpose-plus-small", revision)}


def test_failed_download_names_mirror_setting_and_local_copy(checkpoint, monkeypatch, tmp_path):
    def download(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(crnet_jax.InputError, match=r"no route\n.*HF_ENDPOINT") as error:
        crnet_jax.load("vitpose-plus-base")
    command = str(error.value).splitlines()[-1].split()
    assert command[:3] == ["hf", "download", "usyd-community/vitpose-plus-base"]
    assert VITPOSE_REVISIONS["vitpose-plus-base"] in command

    local_copy = tmp_path / command[command.index("--local-dir") + 1]
    local_copy.parent.mkdir()
    local_copy.symlink_to(checkpoint)
    assert crnet_jax.load("vitpose-plus-base").config == crnet_jax.load(checkpoint).config


@pytest.mark.parametrize(
    ("changes", "suffix", "message"),
    [
        ({"model_type": "dinov2"}, "", "model_type must be 'vitpose' .* got 'dinov2'"),
        ({"scale_factor": 8}, "", r"config\.json: .*8.*scale_factor"),
        ({"backbone_config": {"hidden_act": "relu"}}, "", r"config\.json: .*relu.*hidden_act"),
        ({"use_simple_decoder": False}, "", r"model\.safetensors does not fit"),
        ({}, ":mpii", "the expert must be one of coco, got 'mpii'"),
    ],
)
def test_unsupported_checkpoint_is_rejected(tmp_path, changes, suffix, message):
    save_vitpose(tmp_path, simple_decoder=True)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(crnet_jax.InputError, match=message):
        crnet_jax.load(f"{tmp_path}{suffix}")
