"""Images through each protocol, with its own client."""

import logging
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import ollama
import openai
import psutil
import pytest
from PIL import Image

from skipstone.load_options import LoadOptions
from skipstone.server import generate, state
from skipstone.server.pool.catalog import Catalog
from skipstone.server.settings import ServerSettings
from tests.images.fakes import seeing_model, tiles_in, tiles_of
from tests.images.files import (
    blank_png,
    chunk,
    claiming,
    data_url,
    exif,
    in_base64,
    part,
    png,
    saved,
    text,
)
from tests.protocols.anthropic import client as messages_api
from tests.protocols.ollama import client as ollama_api
from tests.server.harness import CHAT, error_of, submitted_to, user, wait_until
from tests.tiny_vision import picture

BAD = b"not a picture " * 500


@pytest.fixture
def start(serve, vision_model):
    def start(settings=None, **options):
        server = serve(seeing_model(vision_model("idefics3"), **options), settings)
        server.submitted = submitted_to(server.model)
        return server

    return start


def assert_saw(server, *seeds):
    assert tiles_in(server.submitted[-1]) == tiles_of(server.model, *seeds)
    return server.submitted[-1].prompt


def block(data):
    source = {"type": "base64", "media_type": "image/jpeg", "data": in_base64(data)}
    return {"type": "image", "source": source}


def input_image(data):
    return {"type": "input_image", "image_url": data_url(data), "detail": "auto"}


def test_openai_chat(start, stream, caplog):
    server, messages = start(), user([part(png(0)), text("Or"), part(png(1), detail="high")])
    server.ask(messages=messages, max_tokens=1, stream=stream)
    prompt = assert_saw(server, 0, 1)
    assert server.http.post("/tokenize", json={"messages": messages}).json()["tokens"] == [*prompt]
    with (
        caplog.at_level(logging.DEBUG, "skipstone"),
        pytest.raises(openai.BadRequestError) as error,
    ):
        server.ask(messages=user([text("A"), part(BAD)]), stream=stream)
    assert error.value.param == "messages[0].content[1]"
    assert in_base64(BAD)[:40] not in str(error.value) + caplog.text


def test_responses(start):
    server = start()
    responses, fields = server.openai.responses, {"model": "fake", "max_output_tokens": 1}
    first = responses.create(input=user([input_image(png(0))]), **fields)
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}

    def going_on(data):
        output = {"type": "function_call_output", "call_id": "a", "output": [input_image(data)]}
        return {"input": [call, output], "previous_response_id": first.id}

    second = responses.create(**going_on(png(1)), **fields)
    count = responses.input_tokens.count(**going_on(png(1))).input_tokens
    assert count == second.usage.input_tokens == len(assert_saw(server, 0, 1))
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 32
    assert responses.input_items.list(first.id).data[0].content[0].image_url == data_url(png(0))
    with pytest.raises(openai.BadRequestError, match=r"`input\[1\].output\[0\]` is not an image"):
        responses.create(**going_on(BAD), **fields)


def test_responses_that_truncate_keep_the_latest_images(start):
    server = start(max_model_len=256)
    turns = [
        turn
        for seed in range(6)
        for turn in (*user([input_image(png(seed))]), *messages_api.assistant("Yes"))
    ]
    server.openai.responses.create(
        model="fake", input=turns[:-1], truncation="auto", max_output_tokens=1
    )
    assert_saw(server, 4, 5)


def test_responses_that_truncate_move_the_cut_seldom_however_large_the_files(start):
    server, turns, lengths = start(limit_mm_per_prompt={"image": 50}), [], set()
    for seed in range(60):
        screenshot = input_image(png(seed)) | {"detail": "low"}
        turns += [*messages_api.assistant("Yes " * 8), *user([screenshot])]
        if seed >= 54:
            body = {"input": turns[1:], "truncation": "auto", "max_output_tokens": 1}
            reply = server.http.post("/v1/responses", json=body).json()
            assert "The input was too long" in str(reply["warnings"])
            assert tiles_in(server.submitted[-1])[-1:] == tiles_of(server.model, seed, low=True)
            lengths.add(len(server.submitted[-1].prompt))
    assert len(lengths) > 2  # If the cut moved on every turn, the length would stay the same.


def test_anthropic(start, stream):
    server = start()

    def history(data):
        result = messages_api.tool_result("a", [text("Here"), block(data)])
        calling = messages_api.assistant([messages_api.tool_use("a", "Hull")])
        return [*user([block(png(0))]), *calling, *user([text("So?"), result, block(png(2))])]

    messages_api.create(server, stream, history(png(1)), max_tokens=1)
    with messages_api.client_of(server) as client:
        count = client.messages.count_tokens(model="fake", messages=history(png(1))).input_tokens
    assert count == len(assert_saw(server, 0, 1, 2))
    with pytest.raises(
        anthropic.BadRequestError, match=r"`messages\[2\].content\[1\].content\[1\]` is"
    ):
        messages_api.create(server, stream, history(BAD), system="Be brief.")


def test_ollama(start, stream, tmp_path):
    server, options = start(), {"num_predict": 1}
    (path := tmp_path / "a.png").write_bytes(png(1))
    message = {"role": "user", "content": "What?", "images": [png(0), path]}
    ollama_api.chat(server, stream, [message], options=options)
    assert "<fake_token_around_image>What?" in server.model.tokenizer.decode(
        prompt := assert_saw(server, 0, 1)
    )
    with ollama_api.client_of(server) as client:
        client.generate("fake", "What?", images=[png(0), path], options=options)
        assert assert_saw(server, 0, 1) == prompt
        client.generate("fake", "A [img-0] B", images=[png(0), path], raw=True, options=options)
        assert_saw(server, 1, 0)
        assert "vision" in client.show("fake").capabilities
        with pytest.raises(ollama.ResponseError, match=r"`images\[1\]` is not an image"):
            client.generate("fake", "What?", images=[png(0), BAD])
        with pytest.raises(ollama.ResponseError, match=r"`messages\[0\].images\[0\]` is not"):
            client.chat("fake", [message | {"images": [BAD]}])


def test_a_raw_prompts_image_has_the_tokens_that_frame_a_chats(serve, vision_model):
    server, images = serve(seeing_model(vision_model("qwen3_5"))), [in_base64(png())]
    _, prompt, _ = ollama_api.sent(server, "/api/generate", prompt="A", images=images, raw=True)
    assert "<|vision_start|><|image_pad|>" in prompt
    assert prompt.endswith("<|image_pad|><|vision_end|>A")


def test_a_model_that_is_not_loaded_shows_whether_it_reads_images(serve, vision_model, tiny_model):
    names = [str(vision_model("gemma3")), str(tiny_model)]
    with ollama_api.client_of(serve(None, catalog=Catalog(allowed=names, loader=None))) as client:
        assert ["vision" in client.show(name).capabilities for name in names] == [True, False]


def test_only_images_may_take_a_body_past_its_limit(start, serve_fake):
    server = start(settings := ServerSettings(max_body_bytes=2000))
    data, limit = png(0), {"max_tokens": 1}
    assert 3000 < len(in_base64(data)) < 5000
    result = messages_api.tool_result("a", [block(data)])
    bodies = {
        CHAT: {"messages": user([part(data)]), **limit},
        "/tokenize": {"messages": user([part(data)])},
        "/v1/messages": {"messages": user([result]), "system": [block(data)], **limit},
        "/api/generate": {
            "prompt": "A",
            "images": [in_base64(data)],
            "options": {"num_predict": 1},
        },
        "/v1/responses": {"input": user([input_image(data)] * 2), **limit},
    }
    for path, body in bodies.items():
        reply = server.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
    again = {"previous_response_id": reply.json()["id"], **limit}
    assert server.http.post("/v1/responses", json=again | {"input": "A"}).status_code == 200
    server.refusal("/v1/responses", again | {"input": user([input_image(data)] * 3)}, 413)
    for content in (data_url(data), [{"url": data_url(data)}], [part(data)] * 5):
        error = server.refusal(CHAT, {"messages": user(content)}, 413)
        assert "2,000 bytes, or 16,000 with its images" in error["message"]
    serve_fake(settings).refusal(CHAT, bodies[CHAT], 413)


def test_waiting_requests_hold_a_bounded_amount_of_tiles(start, monkeypatch):
    for module in (generate, state):
        monkeypatch.setattr(module, "MAX_TILE_BYTES", 1000)
    server, body = start(), {"messages": user([part(png())]), "max_tokens": 1}
    server.model.backend.hold()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(server.http.post, CHAT, json=body)
        wait_until(lambda: server.submitted)
        second = server.http.post(CHAT, json=body)
        server.model.backend.release()
        assert first.result().status_code == 200
    assert "decoded images" in error_of(second, 429)["message"]
    wait_until(lambda: server.http.post(CHAT, json=body).status_code == 200)


@pytest.fixture
def capped(vision_model):
    """A server in a process of its own. `allow` caps its memory at that much more than it has."""
    command = [sys.executable, "-m", "skipstone", "serve", vision_model("idefics3"), "--port", "0"]
    command += ["--threads", "1", "--log-level", "error"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1].removesuffix("/v1")
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:

                def ask(data):
                    return http.post(CHAT, json={"messages": user([part(data)]), "max_tokens": 1})

                def allow(megabytes):
                    limit = psutil.Process(process.pid).memory_info().vms + megabytes * 2**20
                    resource.prlimit(process.pid, resource.RLIMIT_AS, (limit, -1))

                assert ask(png(0, (200, 200))).status_code == 200
                yield ask, allow
        finally:
            process.terminate()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has prlimit.")
def test_cut_and_huge_files_are_refused_under_a_cap_on_memory(capped):
    ask, allow = capped
    allow(150)
    animated = chunk(b"acTL", bytes([0, 0, 0, 1] * 2))
    forms = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
    huge = [blank_png(12_000, 12_000), blank_png(12_000, 12_000, animated)]
    huge += [claiming(form, 16_000, 16_000) for form in forms[1:]]
    for data in (*huge, claiming("JPEG", 60_000, 60_000)):
        assert "pixels. An image may have" in error_of(ask(data), 400)["message"]
    for whole in (saved(picture(300, 300), form) for form in forms):
        assert "`messages[0].content[0]` is a cut" in error_of(ask(whole[:-2000]), 400)["message"]
    # These would not fit if they were whole, so they must be found cut before they are decoded.
    for cut in (claiming("JPEG", 8000, 8000)[:-2], blank_png(8000, 8000)[:-100]):
        assert "its end is missing" in error_of(ask(cut), 400)["message"]
    assert "no memory" in error_of(ask(claiming("JPEG", 8000, 8000)), 503)["message"]
    assert ask(png()).status_code == 200


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has prlimit.")
def test_the_largest_images_at_once_take_the_memory_of_one(capped):
    ask, allow = capped
    allow(900)
    files = [blank_png(8192, 8192 - n) for n in range(4)]
    files.append(saved(Image.new("RGB", (16_320, 12_240)), "JPEG", exif=exif(6)))
    files.append(saved(picture(4032, 3024), "JPEG", quality=98, exif=exif(6)))
    assert len(files[-1]) > 8 * 2**20
    with ThreadPoolExecutor(len(files)) as pool:
        assert [reply.status_code for reply in pool.map(ask, files)] == [200] * len(files)


def test_a_model_that_is_not_loaded_counts_images_under_the_operators_cap(vision_model):
    options = LoadOptions(max_image_tokens=9)
    catalog = Catalog(allowed=[str(vision_model("idefics3"))], loader=None, options=options)
    preview = catalog.preview(catalog.find(catalog.default))
    assert preview.chat.images.processor.num_tokens(99, 99) == 9
