import shutil

import pytest

from skipstone.loaded import load_model
from tests.chat.bos import add_bos
from tests.server.fakes import says
from tests.server.harness import APPLE, CHAT, COMPLETIONS, force, user


def prompt_ids(server, path, **body):
    reply = server.http.post(path, json={**body, "max_tokens": 1, "return_token_ids": True}).json()
    return (reply if path == CHAT else reply["choices"][0])["prompt_token_ids"]


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_batch_gives_each_prompt_its_own_choices_in_order(smol, stream, as_ids):
    prompts = ["Once upon a time there", "1, 2,", "def"]
    fields = {"n": 2, "seed": 5, "temperature": 1.2, "max_tokens": 4, "echo": True}
    alone = [answer for prompt in prompts for answer in smol.ask_all(prompt, **fields)]
    batch = [smol.model.tokenizer.encode(prompt) for prompt in prompts] if as_ids else prompts
    together = smol.ask_all(batch, stream=stream, **fields)
    assert [answer.text for answer in together] == [answer.text for answer in alone]
    assert together[0].usage.total_tokens == sum(a.usage.total_tokens for a in alone[::2])


def test_token_ids_come_back_as_they_were_sent(smol, stream):
    reply = smol.create(
        [5, 6, 7], **force(APPLE), max_tokens=2, return_token_ids=True, stream=stream
    )
    first, *later = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert first.prompt_token_ids == [5, 6, 7]
    assert not any(hasattr(choice, "prompt_token_ids") for choice in later)
    assert [id_ for c in (first, *later) for id_ in getattr(c, "token_ids", [])] == [APPLE] * 2


def test_a_chat_has_its_prompts_ids_at_the_top_of_its_first_chunk(serve_fake):
    server = serve_fake(script=says("a"))
    first, *later = server.events(CHAT, messages=user("Hi"), n=2, return_token_ids=True)
    assert bytes(first["prompt_token_ids"]) == b"Hi|"
    assert not any("prompt_token_ids" in event for event in later)


def test_the_template_gets_the_requests_variables(serve_fake):
    variables = {"mood": "glad", "template": 1, "self": 2}
    ids = prompt_ids(serve_fake(), CHAT, messages=user("Hi"), chat_template_kwargs=variables)
    assert bytes(ids) == b"Hi|glad"


def test_the_generation_prompt_can_be_left_off(smol):
    without = prompt_ids(smol, CHAT, messages=user("Hi"), add_generation_prompt=False)
    usual = prompt_ids(smol, CHAT, messages=user("Hi"))
    assert usual == without + smol.model.tokenizer.encode("<|im_start|>assistant\n")


def test_a_prompt_starts_with_one_bos_whoever_adds_it(serve, tiny_model, tmp_path):
    server = serve(load_model(add_bos(shutil.copytree(tiny_model, tmp_path / "model"))))
    chat = prompt_ids(server, CHAT, messages=user("Hi"))
    assert chat[0] == 1 != chat[1]
    bare = prompt_ids(server, COMPLETIONS, prompt="Hi", add_special_tokens=False)
    assert 1 not in bare
    assert prompt_ids(server, COMPLETIONS, prompt="Hi") == [1, *bare]
    assert prompt_ids(server, COMPLETIONS, prompt=bare) == bare

    echoed = server.ask("Hi", echo=True, logprobs=0, max_tokens=0)
    assert (echoed.text, echoed.joined("text_offset")[:2]) == ("Hi", [0, 0])


def test_a_cache_hit_shows_only_in_cached_tokens(smol, stream):
    prompt = list(range(1000 + stream, 1300 + stream))
    cold, warm = (smol.ask(prompt, max_tokens=2, temperature=0, stream=stream) for _ in range(2))
    assert cold.usage.prompt_tokens == warm.usage.prompt_tokens == 300
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert 256 <= warm.usage.prompt_tokens_details.cached_tokens < 300
    assert warm.text == cold.text


def test_different_salts_share_no_prefix(serve_fake):
    server = serve_fake()
    usages = [server.ask("x" * 100, cache_salt=salt).usage for salt in ("a", "b", None, "a")]
    hits = [usage.prompt_tokens_details.cached_tokens > 0 for usage in usages]
    assert hits == [False, False, False, True]
