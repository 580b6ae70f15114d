"""Every kind of input gives the examples that the engine and transformers would."""

import json
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM

from skipstone import LLM
from skipstone.datafiles.text import DataFileError
from skipstone.datafiles.traffic import TrafficLog
from skipstone.export.file import HiddenStatesSpec
from tests.batch.jobs import write_lines
from tests.train.runs import examples, questions, run

TAPS = [2, 1, 0]  # The default, for three layers.


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, speculate="off", threads=1) as llm:
        yield llm


def split(example):
    start = len(example["hidden_states"]) - len(example["top_ids"])
    return example["token_ids"][:start].tolist(), example["token_ids"][start:].tolist()


def contents(out):
    """Less the replies that end at once, which teach nothing."""
    kept = (e for e in examples(out).values() if len(e["top_ids"]))
    return sorted((*split(e), e["top_ids"].tolist()) for e in kept)


def test_replies_and_states_are_the_engines(llm, trained):
    collected = examples(trained)
    assert (len(collected), len(examples(trained, "held-out"))) == (60, 6)
    for example in collected.values():
        prompt, reply = split(example)
        assert (
            list(llm.generate(prompt, max_tokens=24, temperature=0).choices[0].token_ids) == reply
        )
        assert example["top_ids"][:, 0].tolist() == reply[1:]
        states = llm.hidden_states((prompt + reply)[:-1], TAPS).astype(ml_dtypes.bfloat16)
        assert np.array_equal(states, example["hidden_states"])


def test_given_replies_get_the_distributions_of_transformers(llm, tiny_model, tmp_path):
    def conversation(text):
        turns = [("human", text * 30), ("gpt", "Hello the pie"), ("human", "and"), ("gpt", text)]
        return {"conversations": [{"from": who, "value": value} for who, value in turns]}

    file = write_lines(tmp_path / "chats.jsonl", map(conversation, questions(4)))
    run(tiny_model, tmp_path / "out", file, quantization="none")
    reference = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    assert len(examples(tmp_path / "out")) == 4
    for example in examples(tmp_path / "out").values():
        prompt, reply = split(example)
        assert llm.detokenize(prompt).endswith("<|im_start|>assistant\n")
        assert llm.detokenize(reply).startswith("Hello the pie<|im_end|>")
        assert reply[-1] == 2
        logits = reference(torch.tensor([prompt + reply])).logits[0, len(prompt) : -1].detach()
        expected = logits.log_softmax(-1).gather(1, torch.from_numpy(example["top_ids"]).long())
        assert np.allclose(example["top_logprobs"], expected, atol=0.02)
        assert np.allclose(example["top_logprobs"], logits.log_softmax(-1).topk(16)[0], atol=0.02)

    run(tiny_model, tmp_path / "own", file, regenerate=True)
    for example in examples(tmp_path / "own").values():
        assert "Hello the pie" in llm.detokenize(split(example)[0])


def test_a_traffic_log_gives_the_examples_of_its_prompts(tiny_model, trained, tmp_path):
    with closing(TrafficLog(tmp_path / "log")) as log:
        log.add("another", [5, 6], [9000])
        for example in examples(trained).values():
            log.add(str(tiny_model), *split(example))
    run(tiny_model, tmp_path / "out", tmp_path / "log")
    assert contents(tmp_path / "out") == contents(trained)

    with closing(TrafficLog(tmp_path / "others")) as log:
        log.add("a", [5], [6])
        log.add("b", [5], [7])
    with pytest.raises(DataFileError, match="several models"):
        run(tiny_model, tmp_path / "out", tmp_path / "others")


def test_a_prompt_that_is_held_out_is_not_also_learnt(tiny_model, tmp_path):
    def prompts_of(kind):
        return {tuple(split(example)[0]) for example in examples(tmp_path / "out", kind).values()}

    with closing(TrafficLog(tmp_path / "log")) as log:
        for prompt in range(5, 15):
            for reply in range(5, 8):
                log.add("m", [prompt, 20], [reply, 21, 22])
    run(tiny_model, tmp_path / "out", tmp_path / "log")
    assert (len(prompts_of("examples")), len(prompts_of("held-out"))) == (9, 1)
    assert prompts_of("examples").isdisjoint(prompts_of("held-out"))


@pytest.mark.parametrize("writer", ["speculators", "serve"])
def test_exported_states_give_the_examples_of_their_prompts(
    llm, tiny_model, trained, tmp_path, writer
):
    folder, layers = tmp_path / "data/hidden_states", (*TAPS, 3) if writer != "serve" else (1, 3)
    folder.mkdir(parents=True)
    source = HiddenStatesSpec(model="m", quantization="q8", layers=layers, hidden_size=96)
    for row, example in enumerate(examples(trained).values()):
        ids, file = example["token_ids"].astype(np.int64), folder / f"hs_{row}.safetensors"
        states = llm.hidden_states(ids.tolist(), layers)
        if writer == "serve":
            file.write_bytes(b"".join(source.encode(ids, len(split(example)[0]), [states])))
        else:
            save_file({"token_ids": ids, "hidden_states": states}, file)
    run(tiny_model, tmp_path / "out", states=tmp_path / "data")
    assert contents(tmp_path / "out") == contents(trained)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["eagle_aux_hidden_state_layer_ids"] == list(layers[:-1])


@pytest.mark.parametrize(
    ("shape", "value", "message"),
    [((9, 4, 64), 0, "does not fit"), ((9, 2, 96), 0, "--layers"), ((9, 4, 96), np.nan, "NaN")],
)
def test_states_of_another_model_are_refused(tiny_model, tmp_path, shape, value, message):
    for row in range(3):
        tensors = {"token_ids": np.arange(9) + row, "hidden_states": np.full(shape, value, "f4")}
        save_file(tensors, tmp_path / f"hs_{row}.safetensors")
    with pytest.raises(DataFileError, match=message):
        run(tiny_model, tmp_path / "out", states=tmp_path)


def test_a_prompt_that_fills_the_context_is_left_out(tiny_model, tmp_path, caplog):
    records = [{"prompt": text} for text in [*questions(5), "x" * 600]]
    run(tiny_model, tmp_path / "out", write_lines(tmp_path / "prompts.jsonl", records))
    assert len(examples(tmp_path / "out")) == 5
    assert "1 prompts of" in caplog.text
