"""`serve` up to the moment it would listen, on fake models."""

import logging
import math
import shlex
from types import SimpleNamespace

import pytest

from skipstone import loaded
from skipstone.backends import forecast
from skipstone.cli import serve_models
from skipstone.cli.options.common import DEFAULT_MODEL
from skipstone.server import app
from skipstone.server.http import listener, runner
from skipstone.server.pool.catalog import Catalog
from tests.server.fakes import fake_model
from tests.server.harness import user


@pytest.fixture
def start(cli, monkeypatch, tiny_model):
    """Gives what a command line loaded and what it would have served, or its error."""
    seen = SimpleNamespace(loads=[])

    def load_model(name, *, progress, **options):
        seen.loads.append(name)
        seen.options = options
        model, _ = fake_model()
        model.name = name
        return model

    def create_app(served, settings):
        seen.served, seen.settings = served, settings

    monkeypatch.setattr(loaded, "load_model", load_model)
    monkeypatch.setattr(forecast, "fetch_model", lambda *_: tiny_model)
    monkeypatch.setattr(serve_models, "find_drafter", lambda *_: None)
    monkeypatch.setattr(app, "create_app", create_app)
    monkeypatch.setattr(runner.HttpServer, "run", lambda *_: None)
    for name in ("freeze", "set_threshold"):
        monkeypatch.setattr(f"gc.{name}", lambda *_: None)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    for name in ("SKIPSTONE_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)

    def run(line):
        seen.status, seen.out, seen.err = cli("serve", "--port", 0, *shlex.split(line))
        return seen

    yield run
    logging.getLogger("skipstone").setLevel(logging.NOTSET)


def test_a_vllm_command_line_works(start, caplog):
    seen = start(
        "o/m --dtype bfloat16 --max_model_len=8K --served-model-name a_b c --api-key k -tp 1 "
        "--max-num-seqs 4 --max_num_batched_tokens 2k --no-enable-prefix-caching --seed 7 "
        "--gpu-memory-utilization 0.9 --enforce-eager --trust_remote_code --tokenizer o/m "
        "--tokenizer_mode mistral --config_format mistral --load_format mistral "
        "--enable-auto-tool-choice --tool-call-parser hermes --allowed-origins '[\"*\"]' "
        "--chat-template '{{ mood }}!' --default-chat-template-kwargs '{\"mood\": \"calm\"}'"
    )
    expected = {"max_model_len": 8192, "max_num_seqs": 4, "max_num_batched_tokens": 2000}
    assert (expected | {"prefix_cache": False}).items() <= seen.options.items()
    settings, model = seen.settings, seen.served.resident
    assert (settings.api_keys, settings.seed, settings.allowed_origins) == (["k"], 7, ["*"])
    assert (seen.loads, model.name) == (["o/m"], "a_b")
    assert model.tokenizer.decode(model.chat.prompt(user("Hi")).token_ids) == "calm!"
    assert "or else q8, not bfloat16" in caplog.text


def test_a_transformers_command_line_works(start):
    seen = start(
        "o/m --host localhost --device cpu --dtype float32 --model-timeout -1 --reasoning off "
        "--default-seed 3 --enable-cors --log-level WARNING --enable-log-requests --no-compile "
        "--continuous-batching --attn-implementation sdpa --cb-block-size 64 --cb-num-blocks 10 "
        "--cb-max-batch-tokens 128 --cb-max-memory-percent 0.8 --cb-use-cuda-graph "
        "--chat-template '{{ enable_thinking }}'"
    )
    expected = {"quantization": "none", "kv_cache_tokens": 640, "max_num_batched_tokens": 128}
    assert expected.items() <= seen.options.items()
    assert (seen.settings.seed, seen.settings.allowed_origins) == (3, ["*"])
    model = seen.served.resident
    assert model.tokenizer.decode(model.chat.prompt(user("Hi")).token_ids) == "False"
    assert seen.served._idle_timeout_s == math.inf


@pytest.mark.parametrize(
    ("config", "speculate"),
    [
        ('{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}', "auto"),
        ('{"method": "mtp", "num_speculative_tokens": 2}', "auto"),
        ('{"method": "eagle3", "model": "o/head", "num_speculative_tokens": 3}', "o/head"),
        ('{"model": "o/small", "revision": "v2"}', "o/small@v2"),
    ],
)
def test_a_speculative_config_names_the_drafter(start, config, speculate):
    assert start(f"o/m --speculative-config '{config}'").options["speculate"] == speculate


@pytest.mark.parametrize(
    ("flags", "served"),
    [("", None), ("--dtype float32 --quantization q8", "q8"), ("--quantization none", "none")],
)
def test_a_quantization_that_is_typed_wins_over_the_dtype(start, flags, served):
    assert start(f"o/m {flags}").options["quantization"] == served


def test_vllm_s_name_for_a_checkpoint_s_scheme_asks_for_nothing(start):
    assert start("o/m --quantization awq_marlin").options["quantization"] is None


def test_a_revision_is_loaded_under_the_plain_name(start):
    seen = start("--model o/m --revision v2")
    assert (seen.loads, seen.served.default) == (["o/m@v2"], "o/m")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("o/m --device tpu", "--device"),
        ("o/m --tensor-parallel-size 2", "--tensor-parallel-size"),
        ("o/m --quantization bitsandbytes", "--quantization"),
        ("o/m --enable-sleep-mode", "--enable-sleep-mode"),
        ("o/m --tokenizer o/other", "--tokenizer"),
        ("o/m --load-format dummy", "--load-format"),
        ("o/m --model o/other", "--model"),
        ("--served-model-name x o/m", "MODEL"),
        ("o/m --api-key ''", "API key"),
        ("o/m --allowed-origins app.example", "--allowed-origins"),
        ("o/m --allowed-hosts a,,b", "--allowed-hosts"),
        ("o/m --chat-template-kwargs []", "JSON object"),
        ("o/m --chat-template absent.jinja", "absent.jinja"),
        ("o/m --tool-call-parser odd", "hermes"),
        ("o/m --cb-num-blocks 2 --kv-cache-tokens 64", "--cb-num-blocks"),
        ("""o/m --speculative-config '{"method": "medusa"}'""", "--speculative-config"),
        ("""o/m --speculate off --speculative-config '{"model": "o/d"}'""", "differ"),
        ("--speculate o/d", "MODEL"),
    ],
)
def test_what_cannot_be_honoured_is_one_line_before_anything_loads(start, flags, named):
    seen = start(flags)
    assert (seen.status > 0, seen.err.count("\n"), seen.loads) == (True, 1, [])
    assert named in seen.err


def test_the_key_comes_from_the_flag_or_else_the_environment_and_is_not_shown(start, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert start("o/m").settings.api_keys == ["theirs"]
    monkeypatch.setenv("SKIPSTONE_API_KEY", "s3cret")
    seen = start("o/m")
    assert seen.settings.api_keys == ["s3cret"]
    assert "s3cret" not in seen.out + seen.err
    assert start("--api-key a --api-key b o/m").settings.api_keys == ["a", "b"]


def test_a_public_address_answers_to_any_name_and_warns_without_a_key(start, caplog, monkeypatch):
    assert start("o/m").settings.allowed_hosts == []
    monkeypatch.setattr(listener, "is_loopback", lambda host: False)
    assert start("o/m --api-key k").settings.allowed_hosts == ["*"]
    assert "--api-key" not in caplog.text
    assert start("o/m --allowed-hosts a,b").settings.allowed_hosts == ["a", "b"]
    assert "--api-key" in caplog.text


@pytest.mark.parametrize(
    ("flags", "cached", "default", "loads"),
    [
        ("", ["a/a", DEFAULT_MODEL], DEFAULT_MODEL, []),
        ("", ["a/a", "b/b"], "a/a", []),
        ("", [], DEFAULT_MODEL, [DEFAULT_MODEL]),
        ("--allowed-models c/c,d/d", [], "c/c", []),
    ],
)
def test_with_no_model_only_an_empty_cache_costs_a_download(
    start, monkeypatch, flags, cached, default, loads
):
    monkeypatch.setattr(Catalog, "names", lambda self: cached)
    seen = start(flags)
    assert (seen.served.resident, seen.served.default, seen.loads) == (None, default, loads)
