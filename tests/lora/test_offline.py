"""Adapters in `LLM`, in vLLM's classes, in batch jobs and in the benchmark."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from skipstone import LLM, ConfigError, ModelError, RequestError
from skipstone.adapted import AdapterCache, load_adapter, restore_adapter
from skipstone.cli.bench import print_tables
from skipstone.compat import vllm
from skipstone.loaded import load_model
from tests.batch.jobs import rows_of, text_of, write_lines
from tests.lora.adapters import write_adapter
from tests.lora.test_serving import GREEDY, SMALL, expected
from tests.server.harness import user
from tests.speculate.heads import write_head


@pytest.fixture
def folders(tmp_path):
    return [write_adapter(tmp_path / name, seed) for seed, name in enumerate(("one", "two"))]


def test_llm_reads_an_adapter_again_once_it_has_changed(tiny_model, folders):
    one, two = expected(tiny_model, *folders)
    with LLM(tiny_model, progress=False, **SMALL) as llm:
        assert llm.generate(["Hello"] * 2, adapter=str(folders[0]), **GREEDY)[1].text == one
        write_adapter(folders[0], seed=1)
        assert llm.stream("Hello", adapter=folders[0], **GREEDY).result().text == two
        with pytest.raises(RequestError, match="`adapter` must be a folder"):
            llm.generate("Hello", adapter=1)


def test_a_drafter_needs_no_adapter_and_changes_no_reply(tiny_model, folders, tmp_path):
    options = {"max_tokens": 24, "logprobs": 1, "temperature": 0, "adapter": folders[0]}
    replies = []
    for speculate in ("off", tiny_model, write_head(tmp_path / "head")):
        with LLM(tiny_model, speculate=speculate, progress=False, **SMALL) as llm:
            replies.append(llm.generate("Hello", **options).choices)
    assert replies[0] == replies[1] == replies[2]


def test_the_cache_keeps_the_adapters_that_were_used_last():
    cache, loads = AdapterCache(2), []
    for key, version in ("a1", "b1", "a1", "c1", "a1", "b1", "b2"):
        cache.get(key, version, lambda: loads.append(key + version) or key)  # noqa: B023
    assert loads == ["a1", "b1", "c1", "b1", "b2"]


def test_another_process_refuses_an_adapter_that_has_changed(tiny_model, folders):
    model = load_model(tiny_model, **SMALL)
    model.close()  # As the process that hands its requests to replicas does.
    adapter = load_adapter(model, folders[0])
    assert restore_adapter(model, adapter) == adapter
    write_adapter(folders[0], seed=7)
    with pytest.raises(ModelError, match="has changed since it was loaded"):
        restore_adapter(model, adapter)


def test_vllms_llm_takes_a_lora_request_for_each_prompt(tiny_model, folders):
    plain, one, two = expected(tiny_model, None, *folders)
    first, second = (vllm.LoRARequest(f.name, i, str(f)) for i, f in enumerate(folders, 1))
    llm = vllm.LLM(tiny_model, enable_lora=True, max_loras=2, max_lora_rank=8)
    params = vllm.SamplingParams(**GREEDY)

    def texts(requests):
        outputs = llm.generate(["Hello"] * len(requests), params, lora_request=requests)
        assert [output.lora_request for output in outputs] == requests
        return [output.outputs[0].text for output in outputs]

    assert texts([second, None, first]) == [two, plain, one]
    (chat,) = llm.chat(user("Hello"), params, lora_request=first)
    assert [chat.outputs[0].text] == expected(tiny_model, folders[0], chat=True)
    search = vllm.BeamSearchParams(beam_width=2, max_tokens=4)
    assert llm.beam_search(["Hello"], search, first) != llm.beam_search(["Hello"], search)

    write_adapter(folders[0], seed=1)
    again = vllm.LoRARequest("one", 1, str(folders[0]), load_inplace=True)
    assert texts([first]) + texts([again]) + texts([first]) == [one, two, two]
    engine = llm.llm_engine
    assert (engine.remove_lora(1), engine.remove_lora(1), engine.list_loras()) == (True, False, {2})
    with pytest.raises(ModelError, match="rank 9"):
        engine.add_lora(vllm.LoRARequest("wide", 3, write_adapter(folders[0], rank=9)))
    with pytest.raises(ConfigError, match="lora_int_id"):
        vllm.LoRARequest("one", 0, "path")
    engine.shutdown()


def test_vllms_async_engine(tiny_model, folders):
    engine = vllm.AsyncLLMEngine(vllm.AsyncEngineArgs(tiny_model, enable_lora=True))

    async def ask(request):
        assert await engine.add_lora(request)
        outputs = engine.generate("Hello", vllm.SamplingParams(**GREEDY), "1", lora_request=request)
        return [output async for output in outputs][-1].outputs[0].text

    request = vllm.LoRARequest("one", 1, lora_local_path=folders[0])
    assert [asyncio.run(ask(request))] == expected(tiny_model, folders[0])
    engine.shutdown()


def test_a_batch_jobs_rows_name_their_adapters(cli, tiny_model, folders, tmp_path):
    names = ["two", None, "one", str(tiny_model), "onee"]
    bodies = ({"model": name, "prompt": "Hello", **GREEDY} for name in names)
    source = write_lines(
        tmp_path / "in.jsonl", ({"url": "/v1/completions", "body": b} for b in bodies)
    )

    def run(output):
        modules = [f"{folder.name}={folder}" for folder in folders]
        assert not cli("batch", tiny_model, source, tmp_path / output, "--lora-modules", *modules)[
            0
        ]
        return rows_of(tmp_path / output)

    *rows, misspelt = run("first.jsonl")
    plain, one, two = expected(tiny_model, None, *folders)
    assert list(map(text_of, rows)) == [two, plain, one, plain]
    assert rows[0]["response"]["body"]["model"] == "two"
    assert misspelt["error"]["code"] == "model_not_found"
    write_adapter(folders[0], seed=9)
    assert run("second.jsonl")[0]["id"] != rows[0]["id"], "it would resume as the same job"


@pytest.mark.slow
def test_the_benchmark(cli, tiny_model, capsys):
    status, out, _ = cli("bench", "lora", tiny_model, "--rounds", "1", "--threads", "1", "--json")
    assert status == 0
    row = (report := json.loads(out))["workloads"][0]
    adapted, base = (row[f"{key}_tokens_per_s"]["median"] for key in ("adapted", "base"))
    assert (row["name"], row["ratio"]["median"]) == ("streams-16", adapted / base)
    print_tables(report)
    assert "4 of rank 16" in capsys.readouterr().out


def test_a_slow_load_holds_up_no_adapter_that_is_kept():
    cache = AdapterCache()
    cache.get("kept", 0, lambda: "first")

    def load_slowly():
        assert others.submit(cache.get, "kept", 0, pytest.fail).result(timeout=10) == "first"
        assert others.submit(cache.remove, "kept").result(timeout=10)
        return "second"

    with ThreadPoolExecutor(1) as others:
        assert cache.get("new", 0, load_slowly) == "second"
    assert list(cache) == ["new"]
