"""From messages with images to the engine's request, against transformers' processors."""

import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from skipstone.chat.prompt import PromptBuilder
from skipstone.chat.template import ChatTemplate
from skipstone.checkpoint.hub import resolve_model
from skipstone.errors import RequestError
from skipstone.frontend.prepare import prepare, render_prompt
from skipstone.frontend.request import ChatRequest, CompletionRequest, GenerationOptions
from skipstone.images import decode, reader
from skipstone.images.processors import load_processor
from skipstone.images.reader import ImageReader
from skipstone.images.sources import ImageSource
from skipstone.server.metrics.exposition import Exposition
from skipstone.text.tokenizer import PromptTooLongError, Tokenizer
from skipstone.types import SamplingParams
from tests.chat.strict_templates import STRICT
from tests.images.fakes import seeing_model, tiles_in, tiles_of
from tests.images.files import data_url, in_base64, part, png, text
from tests.server.fakes import fake_model
from tests.server.harness import wait_until
from tests.tiny_vision import picture, reference_processor

# The habits of the families' own templates. Each writes IMAGE for an image.
_PARTS = (
    "{% for p in m.content %}{% if p.type == 'image' %}IMAGE{% else %}{{ p.text FILTER }}"
    "{% endif %}{% endfor %}"
)
_EITHER = "{% if m.content is string %}{{ m.content FILTER }}{% else %}" + _PARTS + "{% endif %}"
HABITS = {
    # Only lists of parts, and no space before a first image.
    "idefics3": "{% for m in messages %}{{ m.role }}:{{ ' ' * (m.content[0].type != 'image') }}"
    + _PARTS.replace("FILTER", "").replace("IMAGE", "<image>")
    + "<|im_end|>{% endfor %}assistant:",
    # Only the first text of a system message, turns that alternate, and trimmed parts.
    "gemma3": "{% set s = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for m in messages[1 if s else 0:] %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('no') }}{% endif %}"
    "<|im_start|>{{ m.role }}:{% if loop.first %}{{ s if s is string else s[0].text }}{% endif %}"
    + _EITHER.replace("FILTER", "| trim").replace("IMAGE", "<start_of_image>")
    + "<|im_end|>{% endfor %}",
    # No image in a system message.
    "qwen3_5": "{% for m in messages %}{% if m.role == 'system' and m.content is not string "
    "and m.content | selectattr('type', '==', 'image') | list %}"
    "{{ raise_exception('no') }}{% endif %}<|im_start|>{{ m.role }}:"
    + _EITHER.replace("FILTER", "").replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    + "<|im_end|>{% endfor %}",
}
CALL = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def say(role, *parts, **fields):
    """A string is a text, and a number the seed of an image."""
    content = [
        text(each) if isinstance(each, str) else part(png(each)) if type(each) is int else each
        for each in parts
    ]
    return {"role": role, "content": content, **fields}


@pytest.fixture
def load(vision_model):
    with ExitStack() as stack:
        yield lambda family, *args, **options: stack.enter_context(
            closing(seeing_model(vision_model(family), *args, **options))
        )


@pytest.fixture
def decoded(monkeypatch):
    """The files that have been decoded."""
    files, real = [], decode.decode
    monkeypatch.setattr(decode, "decode", lambda file: files.append(file) or real(file))
    return files


def chat(messages, **options):
    return ChatRequest(messages=messages, options=GenerationOptions(**options))


def request_for(model, messages, **options):
    return prepare(model, chat(messages, **options)).requests[0]


def assert_as_transformers(builder, folder, template):
    processor = reference_processor(folder)
    turns = [
        ("system", "Be brief."),
        ("user", 0, 1, " Which is bluer? \n", 2),
        ("assistant", "The first."),
        ("user", "And this: ", 0, "\nWell?"),
    ]
    plain = [
        say(role, *({"type": "image"} if type(p) is int else p for p in rest))
        for role, *rest in turns
    ]
    written = processor.tokenizer.apply_chat_template(
        plain, chat_template=template, tokenize=False, add_generation_prompt=True
    )
    images = [[picture(40, 24, seed) for seed in (0, 1, 2, 0)]]
    expected = processor(text=[written], images=images, add_special_tokens=False)["input_ids"][0]
    assert builder.prompt([say(*turn) for turn in turns]).token_ids == list(expected)


@pytest.mark.parametrize("family", HABITS)
def test_the_tokens_are_those_of_transformers(family, load, vision_model):
    assert_as_transformers(load(family, HABITS[family]).chat, vision_model(family), HABITS[family])


@pytest.mark.slow
def test_the_tokens_are_those_of_transformers_for_smolvlm():
    folder = resolve_model("HuggingFaceTB/SmolVLM-256M-Instruct", with_vision=True)
    images = ImageReader(load_processor(folder))
    builder = PromptBuilder(ChatTemplate.load(folder), Tokenizer.load(folder), (), images)
    assert_as_transformers(builder, folder, None)


@pytest.mark.parametrize("name", [*HABITS, *STRICT])
def test_images_keep_their_places_through_any_repair(name, load):
    model = load(name, HABITS[name]) if name in HABITS else load("qwen3_5", STRICT[name])
    rng, placeholder = random.Random(0), model.image_processor.placeholder_id
    for _ in range(8):
        roles = rng.choices(["system", "user", "assistant", "tool", "critic", "call"], k=5)
        messages = [
            say("assistant", tool_calls=[CALL])
            if role == "call"
            else say(role, f"[{seed}", seed, f"{seed}]", tool_call_id="a")
            for seed, role in enumerate(roles)
        ]
        request = request_for(model, messages)
        seeds = [seed for seed, role in enumerate(roles) if role != "call"]
        before = [model.tokenizer.decode(request.prompt[:start]) for start, _ in request.images]
        owners = [int(text[text.rindex("[") + 1]) for text in before]
        assert sorted(set(owners)) == seeds
        assert tiles_in(request) == tiles_of(model, *dict.fromkeys(owners))
        assert request.prompt.count(placeholder) == sum(t.num_tokens for t in tiles_in(request))


def test_a_system_messages_image_has_the_tokens_that_frame_a_users(load):
    model = load("qwen3_5", HABITS["qwen3_5"])
    prompt = model.tokenizer.decode(request_for(model, [say("system", 0), say("user", 0)]).prompt)
    assert prompt.count("<|vision_start|><|image_pad|>") == 2


def test_a_template_that_reorders_or_drops_messages_shows_the_right_images(load):
    template = "{% for m in messages[::-1] %}{{ m.content.split('CUT')[-1] }}{% endfor %}"
    model = load("gemma3", template)
    generation = prepare(model, chat([say("user", 0), say("assistant", 1, "CUT"), say("user", 2)]))
    assert tiles_in(generation.requests[0]) == tiles_of(model, 2, 0)
    (warning,) = generation.warnings
    assert "and so the image. See `messages[1].content[0]`" in warning


@pytest.mark.parametrize("flagged", [True, False])
@pytest.mark.parametrize("family", HABITS)
def test_text_that_spells_an_images_tokens_stays_text(family, flagged, vision_model, tmp_path):
    folder = shutil.copytree(vision_model(family), tmp_path / "model")
    saved = json.loads((folder / "tokenizer.json").read_text())
    saved["added_tokens"] = [token | {"special": flagged} for token in saved["added_tokens"]]
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    with closing(seeing_model(folder)) as model:
        processor = model.image_processor
        spelt = processor.marker + model.tokenizer.token_text(processor.placeholder_id)
        request = request_for(model, [say("user", f"a{spelt}b", 0, f"c{spelt}d")])
        assert tiles_in(request) == tiles_of(model, 0)
        assert f"a{spelt}b" in model.tokenizer.decode(request.prompt)
        assert processor.placeholder_id not in request_for(model, [say("user", spelt)]).prompt


URL, ENCODED = data_url(png()), in_base64(png())
SOURCE = {"type": "base64", "media_type": "image/png", "data": ENCODED}
SPELLINGS = [
    {"type": "image_url", "image_url": URL},
    {"type": "input_image", "image_url": URL, "file_id": None, "detail": "auto"},
    {"type": "image", "source": SOURCE, "cache_control": {"type": "ephemeral"}},
    {"type": "image", "source": {"type": "url", "url": URL}},
    {"type": "image", "data": ENCODED, "mimeType": "image/png"},
    {"type": "image", "base64": ENCODED, "mime_type": "image/png"},
    {"type": "image", "image": URL},
    {"type": "image", "url": URL},
    {"type": "file", "mediaType": "image/png", "data": ENCODED},
    {"type": "file", "file": {"filename": "a.png", "file_data": URL}},
    {"type": "input_file", "file_data": URL},
    {"type": "resource", "resource": {"uri": "a.png", "mimeType": "image/png", "blob": ENCODED}},
    {"type": "tool_result", "content": [{"type": "image", "source": SOURCE}]},
    {
        "type": "tool-result",
        "output": {"type": "content", "value": [{"type": "image-url", "url": URL}]},
    },
    {"image_url": URL},
    {"image": {"format": "png", "source": {"bytes": ENCODED}}},
    {"inline_data": {"mime_type": "image/png", "data": ENCODED}},
    {"type": "image_pil", "image_pil": picture(40, 24)},
    picture(40, 24),
    png(),
]


def test_each_vendors_spelling_is_the_same_image(load, tmp_path):
    model = load("idefics3")
    (path := tmp_path / "a.png").write_bytes(png())
    messages = [say("user", spelling) for spelling in (*SPELLINGS, path)]
    for message in (*messages, {"role": "user", "images": [ENCODED]}):
        assert tiles_in(request_for(model, [message])) == tiles_of(model, 0), message
    low = request_for(model, [say("user", part(png(), detail="low"))])
    assert tiles_in(low) == tiles_of(model, 0, low=True) != tiles_of(model, 0)


def test_what_is_not_an_image_is_not_read_as_one(load):
    pdf = {"type": "file", "file": {"file_data": "data:application/pdf;base64,AAAA"}}
    result = say("tool", {"image_url": "https://example.invalid/a.png"})
    generation = prepare(model := load("gemma3"), chat([say("user", pdf), result]))
    assert not generation.requests[0].images
    assert "example.invalid/a.png" in model.tokenizer.decode(generation.requests[0].prompt)
    assert "reads only text and images" in generation.warnings[0]


def test_a_model_for_text_reads_no_image_and_says_so():
    model, _ = fake_model()
    with closing(model):
        images = (part("https://example.invalid/a.png"), picture(1, 1), b"x", Path("missing.png"))
        generation = prepare(model, chat([say("user", *images)]))
    assert model.tokenizer.decode(generation.requests[0].prompt).count("[image omitted]") == 4
    assert "reads only text, so" in generation.warnings[0]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", HABITS)
def test_truncation_keeps_an_image_whole_or_drops_it(family, side, load):
    model, messages = load(family), [say("user", "a", 0, 1, "b", 2, "c")]
    whole, counts = request_for(model, messages).prompt, set()
    frames = set(model.tokenizer.encode(model.image_processor.text(40, 24)))
    frames = frames.intersection(model.tokenizer.special_tokens)
    for limit in range(1, len(whole) + 1):
        request = request_for(model, messages, truncate_prompt_tokens=limit, truncation_side=side)
        counts.add(count := len(request.images) // len(tiles_of(model, 0)))
        prompt, seeds = request.prompt, range(count) if side == "right" else range(3 - count, 3)
        assert len(prompt) <= limit
        assert prompt == (whole[: len(prompt)] if side == "right" else whole[-len(prompt) :])
        assert tiles_in(request) == tiles_of(model, *seeds)
        assert 3 * sum(map(prompt.count, frames)) == count * sum(map(whole.count, frames))
    assert counts == {0, 1, 2, 3}


def test_nothing_is_decoded_for_a_count_or_a_request_over_a_limit(load, decoded, monkeypatch):
    model = load("gemma3", max_model_len=128, limit_mm_per_prompt={"image": 4})
    four = [say("user", 0, 1, 2, 3)]
    assert len(render_prompt(model, chat(four)).token_ids) > 4 * 36
    each = len(model.tokenizer.encode(model.image_processor.text(40, 24), add_special_tokens=False))
    with pytest.raises(PromptTooLongError, match=f"Images take {4 * each} of those tokens"):
        request_for(model, four)
    with pytest.raises(RequestError, match=r"`messages\[0\].content\[4\]` is image 5 of 5.*-mm-"):
        request_for(model, [say("user", 0, 1, 2, 3, 4)])
    with pytest.raises(RequestError, match=r"`messages\[0\].content\[1\]` is not an image"):
        request_for(model, [say("user", 0, b"text")])
    with pytest.raises(RequestError, match="names a stored file"):
        request_for(model, [say("user", {"type": "input_image", "file_id": "file-1"})])
    assert decoded == []
    request_for(model, four, truncate_prompt_tokens=70)
    assert decoded == [png(3)]
    monkeypatch.setattr(reader, "MAX_REQUEST_BYTES", len(png()) + 100)
    with pytest.raises(RequestError, match=r"With `messages\[0\].content\[1\]`, the request's"):
        request_for(model, [say("user", 0, 1)])


def test_a_history_with_too_many_images_loses_its_oldest_in_steps(load):
    model = load("qwen3_5", max_model_len=4096, limit_mm_per_prompt={"image": 8})
    messages, last, misses = [say("system", 99), say("user", "Go")], (), []
    for turn in range(14):
        messages += [say("assistant", tool_calls=[CALL]), say("tool", turn, tool_call_id="a")]
        generation = prepare(model, chat(messages))
        (request,), omitted = generation.requests, max(0, (turn - 5) // 2 * 2)
        assert tiles_in(request) == tiles_of(model, 99, *range(omitted, turn + 1))
        assert model.tokenizer.decode(request.prompt).count("[image omitted]") == omitted
        about_images = [warning for warning in generation.warnings if "image" in warning]
        assert len(about_images) == bool(omitted)
        assert all("oldest. See `messages[3].content[0]`" in each for each in about_images)
        misses += [turn] * (tuple(request.prompt[: len(last)]) != last)
        last = tuple(request.prompt[:-20])
    assert misses == [7, 9, 11, 13]
    with pytest.raises(RequestError, match="is image 9 of 23"):
        request_for(model, [*messages, say("assistant", "Done"), say("user", *range(8))])


def test_a_file_is_decoded_once_while_there_is_room(vision_model, decoded):
    images = ImageReader(load_processor(vision_model("gemma3")), cache_bytes=5 * 48 * 48 * 3 // 2)
    for seed, salt in [(0, None), (1, None), (0, None), (2, None), (0, None), (1, None), (1, "a")]:
        (opened,) = images.open([ImageSource(data_url(png(seed)), "")])
        assert images.process(opened, salt) == images.processor.process(picture(40, 24, seed)).tiles
    assert decoded == [png(seed) for seed in (0, 1, 2, 1, 1)]
    assert 2 * 48 * 48 * 3 <= images.cached_bytes <= 5 * 48 * 48 * 3 // 2


def test_the_metrics_count_both_caches_of_an_image(load):
    model = load("gemma3")
    request = request_for(model, [say("user", 0)], params=SamplingParams(max_tokens=1))
    decoded_bytes = model.stats().image_bytes_cached
    assert decoded_bytes >= 48 * 48 * 3
    model.submit(request).result()
    wait_until(lambda: model.stats().image_bytes_cached > decoded_bytes)
    stats = model.stats()
    line = f'skipstone:image_bytes_cached{{model_name="m"}} {stats.image_bytes_cached:.1f}'
    assert line in Exposition({}, {"m": stats}).text().decode()


def test_one_image_is_decoded_at_a_time(load, monkeypatch):
    model, real, busy, overlaps = load("gemma3"), decode.decode, threading.Lock(), []

    def watched(file):
        overlaps.append(busy.locked())
        with busy:
            threading.Event().wait(0.01)
            return real(file)

    monkeypatch.setattr(decode, "decode", watched)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda seed: request_for(model, [say("user", seed % 4)]), range(8)))
    assert overlaps == [False] * 4


def test_a_message_with_an_image_can_be_continued(load):
    messages = [say("user", "Hi"), say("assistant", 0, "It is")]
    request = ChatRequest(messages=messages, continue_final_message=True, echo=True)
    generation = prepare(model := load("qwen3_5"), request)
    assert model.tokenizer.decode(generation.requests[0].prompt).endswith("<|vision_end|>It is")
    assert generation.prompts[0].echo == "It is"


@pytest.mark.parametrize("family", HABITS)
def test_a_plain_prompt_has_a_marker_for_each_image(family, load):
    model, images = load(family), [ImageSource(png(seed), "image") for seed in (0, 1)]
    marker = model.image_processor.marker
    for prompt in (written := f"a{marker}{marker}b", model.tokenizer.encode(written)):
        (request,) = prepare(model, CompletionRequest(prompts=[prompt], images=images)).requests
        assert tiles_in(request) == tiles_of(model, 0, 1)
    with pytest.raises(RequestError, match="but has 1 for 2"):
        prepare(model, CompletionRequest(prompts=[marker], images=images))
