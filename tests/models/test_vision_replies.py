"""From a chat with pictures to the reply, against transformers."""

import json
import shutil

import numpy as np
import pytest

from skipstone import LLM
from skipstone.checkpoint.hub import resolve_model
from tests.models.pictures import QUESTIONS, SMOLVLM, real_picture
from tests.tiny_vision import VISION_FAMILIES, picture, reference_inputs, reference_model


def chat(*parts):
    """Skipstone's messages and transformers', which have the images apart."""
    ours = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    theirs = [p if isinstance(p, dict) else {"type": "image"} for p in ours]
    images = [p for p in parts if not isinstance(p, str)]
    return [{"role": "user", "content": ours}], [{"role": "user", "content": theirs}], images


def check_reply(llm, folder, model, parts, max_tokens, tolerance):
    ours, theirs, images = chat(*parts)
    inputs = reference_inputs(folder, theirs, images)
    [prompt] = inputs["input_ids"].tolist()
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, max_new_tokens=max_tokens, **options)
    reply = llm.chat(ours, temperature=0, max_tokens=max_tokens, logprobs=0)
    assert list(reply.prompt_token_ids) == prompt
    [choice] = reply.choices
    assert list(choice.token_ids) == expected.sequences[0, len(prompt) :].tolist()
    logprobs = [step.log_softmax(-1).max().item() for step in expected.logits]
    assert np.allclose([each.logprob for each in choice.logprobs], logprobs, atol=tolerance)


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_the_greedy_reply_is_that_of_transformers(vision_model, name):
    folder = vision_model(name)
    model = reference_model(folder)
    with LLM(folder, quantization="none", threads=2, progress=False) as llm:
        for parts in (
            [picture(70, 37), "Hello"],
            ["the apple", picture(20, 90, 1), "and", picture(1, 1, 2), "pie"],
        ):
            check_reply(llm, folder, model, parts, 12, 0.01)


@pytest.mark.parametrize(
    ("file", "settings", "reason"),
    [
        ("config.json", {"image_token_id": 7}, "its tokenizer disagrees"),
        ("config.json", {"scale_factor": 3}, "modality_projection.proj.weight"),
        ("preprocessor_config.json", {"image_std": 1e-30}, "image_std must be at least"),
    ],
)
def test_a_model_with_bad_image_settings_still_reads_text(
    vision_model, tmp_path, caplog, file, settings, reason
):
    folder = shutil.copytree(vision_model("idefics3"), tmp_path / "model")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))
    with LLM(folder, threads=1, quantization="none", progress=False) as llm:
        prompt = llm.chat(chat(picture(9, 9))[0], max_tokens=1).prompt_token_ids
        assert "[image omitted]" in llm.detokenize(prompt)
    assert reason in caplog.text


@pytest.fixture(scope="module")
def smolvlm():
    folder = resolve_model(SMOLVLM)
    return folder, reference_model(folder)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", QUESTIONS)
def test_smolvlm_gives_the_greedy_reply_of_transformers(smolvlm, name):
    with LLM(smolvlm[0], quantization="none", progress=False) as llm:
        check_reply(llm, *smolvlm, [real_picture(name), QUESTIONS[name]], 48, 0.02)


@pytest.mark.slow
def test_smolvlm_reads_a_screenshot_in_the_default_format():
    messages, _, _ = chat(real_picture("screenshot"), QUESTIONS["screenshot"])
    with LLM(SMOLVLM, progress=False) as llm:
        reply = llm.chat(messages, temperature=0, max_tokens=20)
    assert reply.choices[0].content.strip() == "Error 507: The disk is full."
