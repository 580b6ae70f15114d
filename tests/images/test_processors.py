"""The image processors give transformers' pixels and text."""

import json
import random
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from skipstone.errors import ModelError
from skipstone.images.processors import load_processor
from tests.tiny_vision import FIRST_ADDED, picture, reference_processor

FAMILIES = ["idefics3", "smolvlm", "gemma3", "qwen3_5"]
_rng = random.Random(0)
SIZES = [(1, 1), (24, 24), (48, 48), (3, 200), (200, 3), (72, 25), (49, 147), (640, 427)]
SIZES += [(_rng.randint(2, 300), _rng.randint(2, 300)) for _ in range(40)]
PAN_AND_SCAN = {
    "do_pan_and_scan": True,
    "pan_and_scan_min_crop_size": 20,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
SETTINGS = [
    *((name, {}) for name in FAMILIES),
    ("idefics3", {"do_image_splitting": False}),
    ("idefics3", {"do_resize": False, "resample": 3}),
    ("idefics3", {"size": {"longest_edge": 60}}),
    ("gemma3", PAN_AND_SCAN),
    ("qwen3_5", {"min_pixels": 1000, "max_pixels": 9000, "resample": 2}),
]


@pytest.fixture
def edited(vision_model, tmp_path):
    def edit(name, settings):
        folder = shutil.copytree(vision_model(name), tmp_path / name)
        file = folder / "preprocessor_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | settings))
        return folder

    return edit


def reference_tiles(inputs):
    """As [tiles, height, width, channels] bytes."""
    values = np.asarray(inputs["pixel_values"])
    if "image_grid_thw" in inputs:
        _, rows, columns = np.asarray(inputs["image_grid_thw"])[0]
        frame = values.reshape(rows // 2, columns // 2, 2, 2, 3, 2, 4, 4)[..., 0, :, :]
        values = frame.transpose(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * 4, columns * 4)
    return np.rint((values.reshape(-1, *values.shape[-3:]).transpose(0, 2, 3, 1) + 1) * 127.5)


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_pixels_and_text_are_those_of_transformers(edited, name, settings):
    folder = edited(name, settings)
    ours, theirs = load_processor(folder), reference_processor(folder)
    options = settings if settings is PAN_AND_SCAN else {}
    for size in SIZES:
        image = picture(*size)
        expected = theirs(text=[ours.marker], images=[[image]], **options)
        [ids], result = expected["input_ids"], ours.process(image)
        assert result.text == ours.text(*size) == theirs.tokenizer.decode(ids), size
        tiles = [np.frombuffer(t.pixels, "u1").reshape(t.height, t.width, 3) for t in result.tiles]
        assert np.array_equal(tiles, reference_tiles(expected)), size
        count = list(ids).count(ours.placeholder_id)
        assert ours.num_tokens(*size) == sum(tile.num_tokens for tile in result.tiles) == count


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("size", [(1, 3_000_000), (3_000_000, 1), (2, 900)])
def test_a_sliver_is_an_image_too(vision_model, name, size):
    processor = load_processor(vision_model(name))
    tiles = processor.process(Image.new("RGB", size, (9, 99, 199))).tiles
    assert 0 < sum(tile.num_tokens for tile in tiles) == processor.num_tokens(*size) <= 1024
    colours = np.frombuffer(b"".join(tile.pixels for tile in tiles), "u1").reshape(-1, 3)
    assert np.abs(colours - np.array([9, 99, 199])).max() <= 1


@pytest.mark.parametrize(
    ("name", "settings", "least"),
    [("idefics3", {}, 9), ("gemma3", PAN_AND_SCAN, 36), ("qwen3_5", {}, 1)],
)
def test_an_image_is_scaled_down_to_the_cap_and_no_further(edited, name, settings, least):
    folder = edited(name, settings)
    free = load_processor(folder)
    for cap in (1, 3, 8, 27, 30, 45, 63, 89, 108, 150, 180):
        capped = load_processor(folder, cap)
        for size in SIZES:
            count, wanted = capped.num_tokens(*size), free.num_tokens(*size)
            assert least <= count <= max(cap, least)
            assert count == wanted or wanted > cap
        result = capped.process(picture(*size))
        assert sum(tile.num_tokens for tile in result.tiles) == count


def test_qwens_published_maximum_is_capped_unless_the_operator_asks(edited):
    folder = edited("qwen3_5", {"size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}})
    assert load_processor(folder).num_tokens(4000, 4000) == 1024
    assert load_processor(folder).num_tokens(4000, 4000, low=True) == 256
    assert load_processor(folder, 2500).num_tokens(4000, 4000) == 2500


@pytest.mark.parametrize(("name", "settings"), [("idefics3", {}), ("gemma3", PAN_AND_SCAN)])
def test_low_detail_is_one_tile(edited, name, settings):
    processor, image = load_processor(edited(name, settings)), picture(200, 90)
    [tile] = processor.process(image, low=True).tiles
    assert tile.num_tokens == processor.num_tokens(200, 90, True) < processor.num_tokens(200, 90)


def test_a_digest_tells_images_and_their_tiles_apart(vision_model):
    processor, image = load_processor(vision_model("idefics3")), Image.new("RGB", (2000, 1500))
    changed = image.copy()
    changed.putpixel((1999, 1499), (0, 0, 1))  # Lost in resizing: all the tiles are black.
    first, again, other = (
        [tile.digest for tile in processor.process(each).tiles]
        for each in (image, image.copy(), changed)
    )
    assert first == again
    assert len({*first, *other}) == 20


def test_the_settings_inside_the_processors_file_come_first(edited):
    folder = edited("idefics3", {})
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    nested = {"image_processor": settings | {"do_image_splitting": False}}
    (folder / "processor_config.json").write_text(json.dumps(nested))
    assert load_processor(folder).num_tokens(99, 99) == 9
    assert load_processor(folder).placeholder_id == FIRST_ADDED


def test_a_model_without_a_tower_or_its_settings_has_no_processor(edited, family_model):
    no_settings, no_tower = edited("gemma3", {}), edited("qwen3_5", {})
    (no_settings / "preprocessor_config.json").unlink()
    weights = load_file(no_tower / "model.safetensors")
    text = {name: weight for name, weight in weights.items() if "visual" not in name}
    save_file(text, no_tower / "model.safetensors")
    for folder in (no_settings, no_tower, family_model("mistral3"), family_model("llama")):
        assert load_processor(folder) is None


@pytest.mark.parametrize(
    ("name", "settings", "key"),
    [
        ("gemma3", {"size": {"height": 50, "width": 48}}, "size.height"),
        ("idefics3", {"max_image_size": {"longest_edge": 32}}, "max_image_size.longest_edge"),
        ("qwen3_5", {"resample": 9}, "resample"),
        ("qwen3_5", {"max_pixels": "many"}, "max_pixels"),
    ],
)
def test_a_bad_setting_is_named_with_its_file(edited, name, settings, key):
    with pytest.raises(ModelError, match=f"preprocessor_config.json, {key} must"):
        load_processor(edited(name, settings))
