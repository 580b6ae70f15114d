"""Images through `LLM`, vLLM's names and the commands, which must all give one answer."""

import json

import numpy as np
import pytest

from skipstone import LLM, RequestError
from skipstone.cli import parse
from skipstone.cli.options.common import engine_options
from skipstone.cli.terminal import printable
from skipstone.compat import vllm
from tests.images.files import data_url, part, png, text
from tests.server.harness import user
from tests.tiny_vision import picture

GREEDY = {"max_tokens": 8, "temperature": 0}
FLAGS = ("--max-tokens", "8", "--temperature", "0", "--threads", "1")


@pytest.fixture(scope="module")
def folder(vision_model):
    return vision_model("qwen3_5")


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, threads=1, progress=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def answers(llm):
    """To one question about each of two images."""
    found = llm.chat([user([part(png(seed)), text("What?")]) for seed in (0, 1)], **GREEDY)
    assert found[0].text != found[1].text
    return [answer.text for answer in found]


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"photo {seed}.png" for seed in (0, 1)]
    for seed, path in enumerate(paths):
        path.write_bytes(png(seed))
    return paths


def test_llm_takes_pillow_images_bytes_and_paths(llm, answers, files):
    for image in (picture(40, 24, 1), png(1), files[1], {"type": "image", "image": files[1]}):
        assert llm.chat(user([image, "What?"]), **GREEDY).text == answers[1]
    with pytest.raises(RequestError, match="allowed_local_media_path"):
        llm.chat(user([{"type": "image", "path": str(files[1])}]))


def test_llm_takes_the_options(folder, llm, answers, files):
    options = {"allowed_local_media_path": files[0].parent, "limit_mm_per_prompt": {"image": 1}}
    with LLM(folder, threads=1, progress=False, max_image_tokens=15, **options) as limited:
        assert limited.chat(user([part(files[0].as_uri()), "What?"]), **GREEDY).text == answers[0]
        with pytest.raises(RequestError, match="is image 2 of 2"):
            limited.chat(user([png(), png()]))
        small, whole = (each.chat(user([picture(64, 40)]), max_tokens=1) for each in (limited, llm))
        assert whole.usage.prompt_tokens - small.usage.prompt_tokens >= 40 - 15
    with LLM(folder, threads=1, progress=False, language_model_only=True) as blind:
        replies = [blind.chat(user([png(seed), "What?"]), **GREEDY).text for seed in (0, 1)]
    assert replies[0] == replies[1]


def test_vllm(folder, answers, files):
    llm = vllm.LLM(folder, allowed_local_media_path=str(files[0].parent))
    params, image = vllm.SamplingParams(**GREEDY), picture(40, 24, 1)
    parts = [{"type": "image_pil", "image_pil": image}, part(files[1].as_uri())]
    outputs = llm.chat([user([each, text("What?")]) for each in parts], params, use_tqdm=False)
    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    prompt = f"<|im_start|>user\n{marker}What?<|im_end|>\n<|im_start|>assistant\n"
    ids = llm.llm_engine._model.tokenizer.encode(prompt, add_special_tokens=False)
    prompts = [
        {"prompt": prompt, "multi_modal_data": {"image": image}},
        {"prompt_token_ids": ids, "multi_modal_data": {"image": [np.asarray(image)]}},
    ]
    outputs += llm.generate(prompts, params, use_tqdm=False)
    assert [output.outputs[0].text for output in outputs] == [answers[1]] * 4
    cut = vllm.SamplingParams(
        truncate_prompt_tokens=len(outputs[0].prompt_token_ids) - 12, **GREEDY
    )
    (output,) = llm.generate(prompts[0], cut, use_tqdm=False)
    assert llm.llm_engine._model.tokenizer.decode(output.prompt_token_ids).endswith(
        prompt.partition(marker)[2]
    )
    assert len(output.prompt_token_ids) < cut.truncate_prompt_tokens
    with pytest.raises(RequestError, match="only images"):
        llm.generate({"prompt": prompt, "multi_modal_data": {"video": [image]}})
    llm.llm_engine.shutdown()


def test_generate_and_chat(cli, folder, tiny_model, answers, files):
    status, out, _ = cli("generate", folder, "--image", files[1], "--prompt", "What?", *FLAGS)
    assert (status, out) == (0, f"{answers[1]}\n")
    lines = f"What?\n/clear\n/image missing.png\n/image '{files[1]}'\nWhat?\n"
    status, out, err = cli("chat", folder, "--image", files[0], *FLAGS, stdin=lines.encode())
    assert (status, out) == (0, "".join(f"{printable(answer)}\n" for answer in answers))
    assert "`missing.png` names a file that cannot be read" in err
    status, _, err = cli("generate", tiny_model, "--image", files[1], "--prompt", "What?")
    assert (status, "no vision tower" in err) == (1, True)


def test_batch(cli, folder, answers, files, tmp_path):
    rows = [
        {"messages": user([part(png(0)), text("What?")])},
        {"url": "/v1/responses", "body": {"input": user([part(files[1].as_uri()), text("What?")])}},
        {"prompt": "What?", "image": files[1].name},
        {"prompt": "What?", "images": [data_url(png()[:-100])]},
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    output, allowed = tmp_path / "out.jsonl", ("--allowed-local-media-path", tmp_path)
    assert cli("batch", folder, source, output, *allowed, *FLAGS)[0] == 0
    chat, response, plain, cut = (json.loads(line) for line in output.read_bytes().splitlines())
    said = [row["response"]["body"]["choices"][0]["message"]["content"] for row in (chat, plain)]
    assert said == answers
    assert response["response"]["body"]["output"][0]["content"][0]["text"] == answers[1]
    assert "`messages[0].images[0]` is a cut" in cut["error"]["message"]


@pytest.mark.parametrize("limit", ['{"image": 2, "video": 0}', "image=2,video=0"])
def test_the_flags_as_vllm_takes_them(limit):
    hosts = ["--allowed-media-domains", "a.org", "b.org,c.org", "--allowed_media_domains", '["d"]']
    options = engine_options(parse(["serve", *hosts, "--limit-mm-per-prompt", limit]))
    assert options["allowed_media_domains"] == ["a.org", "b.org", "c.org", "d"]
    assert options["limit_mm_per_prompt"] == {"image": 2, "video": 0}
