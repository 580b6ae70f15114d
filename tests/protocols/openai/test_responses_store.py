"""Stored responses: chains, references, who may see them, and the bound on their memory."""

import asyncio
import gc
import json
import tracemalloc
from contextlib import closing
from random import Random

import openai
import pytest
from openai.types.responses import ResponseItemList

from skipstone.batch.answers import _make_deterministic
from skipstone.errors import RequestError
from skipstone.protocols.body import parse_body
from skipstone.protocols.openai.responses.body import ResponsesBody
from skipstone.protocols.openai.responses.store import ResponseStore, StoredItem
from skipstone.server.settings import ServerSettings
from tests.protocols.openai.test_responses import BUSY, RESPONSES, TOOLS, prompted, respond
from tests.protocols.openai.test_tools import ROOMY, THINKER
from tests.server.fakes import fake_model, says
from tests.server.harness import error_of, user


def test_a_chain_has_the_prompt_of_its_items_but_not_its_instructions(serve_fake, stream):
    server = serve_fake(template=THINKER, script=says(BUSY), **ROOMY)
    first = respond(server, stream, input="Hi", instructions="Old rules", tools=TOOLS)
    output = [item.to_dict() for item in server.openai.responses.retrieve(first.id).output]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "09:00"}
        for call in first.output[2:]
    ]
    expected, _ = prompted(server, input=[*user("Hi"), *output, *results], tools=TOOLS)
    prompt, second = prompted(server, previous_response_id=first.id, input=results, tools=TOOLS)
    assert prompt == expected
    assert (second["previous_response_id"], second["store"]) == (first.id, True)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    del references[0]["type"]
    assert prompted(server, input=[*user("Hi"), *references, *results], tools=TOOLS)[0] == expected


def test_a_response_is_retrieved_until_it_is_deleted_and_its_chain_goes_on(serve_fake):
    server = serve_fake(script=says("ok"))
    responses, first = server.openai.responses, respond(server, False, input="One")
    second = respond(server, False, input="Two", previous_response_id=first.id)
    assert responses.retrieve(first.id).to_dict() == first.to_dict()
    assert error_of(server.http.get(f"{RESPONSES}/{first.id}?stream=true"), 400)["param"]
    responses.delete(first.id)
    unstored = respond(server, False, input="One", store=False)
    assert not unstored.store
    for gone in (first, unstored):
        for ask in (responses.retrieve, responses.delete, responses.input_items.list):
            with pytest.raises(openai.NotFoundError):
                ask(gone.id)
        error = server.refusal(RESPONSES, {"input": "Hi", "previous_response_id": gone.id})
        assert error["code"] == "previous_response_not_found"
        assert server.refusal(RESPONSES, {"input": [{"id": gone.output[0].id}]})
    assert prompted(server, previous_response_id=second.id)[0] == "One|ok|Two|ok|"


def test_input_items_are_listed_a_page_at_a_time(serve_fake):
    server = serve_fake(script=says("ok"))
    items = [*user("One"), {"role": "assistant", "content": "Two"}, *user("Three")]
    first = respond(server, False, input=items)
    last = respond(server, False, input="Four", previous_response_id=first.id)
    path, texts = f"{RESPONSES}/{last.id}/input_items", ["One", "Two", "Three", "ok", "Four"]
    newest_first = ResponseItemList.model_validate(server.http.get(path).json()).data
    assert [item.content[0].text for item in newest_first] == texts[::-1]
    pages = server.openai.responses.input_items.list(last.id, limit=2, order="asc")
    assert len(pages.data) == 2
    assert [item.content[0].text for item in pages] == texts
    assert prompted(server, input=[{"id": newest_first[-1].id}])[0] == "One|"
    for name in ("limit", "order", "after"):
        assert error_of(server.http.get(path, params={name: "0"}), 400)["param"] == name


def test_one_key_cannot_see_or_delete_what_another_stored(serve_fake):
    server = serve_fake(ServerSettings(api_keys=["ann", "bob"]), script=says("ok"))
    ann, bob = (server.openai.with_options(api_key=key).responses for key in ("ann", "bob"))
    hers = ann.create(model="fake", input="Secret")
    for ask in (bob.retrieve, bob.delete, bob.input_items.list):
        with pytest.raises(openai.NotFoundError):
            ask(hers.id)
    for fields in ({"previous_response_id": hers.id}, {"input": [{"id": hers.output[0].id}]}):
        for ask in (bob.create, bob.input_tokens.count):
            with pytest.raises(openai.BadRequestError, match="is stored for this API key"):
                ask(model="fake", **fields)
    assert ann.retrieve(hers.id).output_text == "ok"


def test_a_client_chooses_no_stored_id(serve_fake):
    server = serve_fake(script=says("ok"))
    first = respond(server, False, input="One")
    forged = [{"id": first.output[0].id, "role": "assistant", "content": "forged"}, *user("Two")]
    second = server.http.post(RESPONSES, json={"input": forged}, headers={"x-request-id": first.id})
    assert second.headers["x-request-id"] == first.id != second.json()["id"]
    assert prompted(server, previous_response_id=first.id)[0] == "One|ok|"
    assert prompted(server, input=[*user("One"), {"id": first.output[0].id}])[0] == "One|ok|"


def test_a_full_store_evicts_what_has_gone_unused_longest(serve_fake):
    server = serve_fake(ServerSettings(max_stored_bytes=20_000), script=says("ok"))

    def is_stored(response):
        return server.http.get(f"{RESPONSES}/{response.id}").status_code == 200

    used, unused = (respond(server, False, input="Hi") for _ in range(2))
    for _ in range(10):
        newest = respond(server, False, input="Hi")
        assert is_stored(used)
    huge = respond(server, True, input="Hi", metadata={"note": "a" * 20_000})
    assert (huge.store, huge.output_text) == (False, "ok")
    assert "not stored" in huge.warnings[0]
    assert [is_stored(each) for each in (used, unused, newest, huge)] == [True, False, True, False]


def test_references_cannot_make_a_request_larger_than_a_body_may_be(serve_fake):
    server = serve_fake(ServerSettings(max_body_bytes=4000), script=says("a" * 400))
    reference = {"id": respond(server, False, input="Hi").output[0].id}
    assert server.refusal(RESPONSES, {"input": [reference] * 20}, 413)


def test_a_browser_may_delete(serve_fake):
    server = serve_fake(ServerSettings(allowed_origins=["https://app.example"]))
    headers = {"origin": "https://app.example", "access-control-request-method": "DELETE"}
    assert server.http.options(f"{RESPONSES}/resp-1", headers=headers).status_code == 200


@pytest.mark.parametrize("body", [b'{"previous_response_id": "a"}', b'{"input": [{"id": "a"}]}'])
def test_a_body_without_a_store_refuses_to_look_anything_up(body):
    with pytest.raises(RequestError, match="stores no responses"):
        parse_body(body, ResponsesBody).to_request()


def test_without_a_store_the_options_for_clients_change_nothing_in_a_response():
    async def reply(**fields):
        body = parse_body(json.dumps({"input": "Hi", **fields}).encode(), ResponsesBody)
        generation = body.prepare(model)
        renderer = body.renderer(generation, "row")
        async with generation.run() as running:
            async for update in running.updates:
                renderer.collect(update)
        return _make_deterministic(renderer.reply(), "row")

    model, _ = fake_model(template=THINKER, script=says("Hm.</think>Yes."))
    options = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    with closing(model):
        plain = asyncio.run(reply())
        assert asyncio.run(reply(store=True, truncation="auto", **options)) == plain
    assert (plain["id"], plain["store"]) == ("row", False)


def save(store, name, previous=None, size=1000):
    inputs = [StoredItem.of_input({"role": "user", "content": "a" * size})]
    return store.save(0, previous, inputs, {"id": name, "output": [{"id": f"msg_{name}"}]})


def test_a_chain_s_history_is_held_once():
    store, previous = ResponseStore(4_000_000), None
    for turn in range(1000):  # As copies, their histories would take 500 MB.
        assert save(store, str(turn), previous)
        previous = store.response(0, str(turn)).turn
    assert store.response(0, "0")
    assert len(previous.conversation()) == 2000


def test_real_memory_stays_within_the_bound_and_all_of_it_comes_back():
    rng, bound = Random(0), 200_000
    gc.collect()
    tracemalloc.start()
    try:
        store = ResponseStore(bound)
        for number in range(1500):
            earlier = store.response(0, str(number - rng.randint(1, 6)))
            if rng.random() < 0.2:  # Perhaps the one that this response is going on from.
                store.delete(0, str(number - rng.randint(1, 6)))
            save(store, str(number), earlier and earlier.turn, rng.choice((1, 1, 100, 8000)))
            snapshot = number % 100 == 0 and tracemalloc.take_snapshot()
            if snapshot:  # Other tests' servers may be allocating too.
                mine = snapshot.filter_traces([tracemalloc.Filter(True, "*/responses/store.py")])
                assert 0 < sum(trace.size for trace in mine.traces) <= bound
    finally:
        tracemalloc.stop()
    for number in range(1500):
        store.delete(0, str(number))
    assert save(store, "all", size=bound - 2000)
    assert store.response(0, "all")
