"""Programs that import `vllm`, run unedited."""

import json
import subprocess
import sys
import types
from itertools import pairwise
from pathlib import Path

import pytest

import skipstone
from skipstone.compat.vllm import install_alias

PROGRAMS = Path(__file__).with_name("programs")
PROMPT = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"


def run(*argv):
    command = [sys.executable, "-m", "skipstone.compat.vllm", *map(str, argv)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def native_reply(tiny_model):
    with skipstone.LLM(tiny_model, progress=False) as llm:
        reply = llm.generate(PROMPT, temperature=0, max_tokens=12)
    assert reply.prompt_token_ids[0] == 1, "the prompt's special tokens should be parsed"
    return reply.choices[0]


@pytest.mark.parametrize("spelling", ["old", "new"])
@pytest.mark.parametrize("program", ["step_loop.py", "async_loop.py"])
def test_a_glm4_style_loop_sees_its_reply_grow(tiny_model, native_reply, program, spelling):
    done = run(PROGRAMS / program, tiny_model, PROMPT, spelling)
    assert done.returncode == 0, done.stderr
    texts = json.loads(done.stdout)
    assert len(texts) == len(native_reply.token_ids) == 12
    assert texts[-1] == native_reply.text
    assert all(later.startswith(earlier) for earlier, later in pairwise(texts))
    assert 'dtype="bfloat16" is served in Skipstone\'s default format, q8' in done.stderr


def test_a_program_keeps_its_arguments_and_status_and_its_children_get_the_alias():
    child = "from vllm.v1.engine.async_llm import AsyncLLM; print(AsyncLLM.__module__)"
    code = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]]); sys.exit(7)"
    done = run("-c", code, "-c", child)
    assert (done.returncode, done.stdout.split(".")[0]) == (7, "skipstone"), done.stderr


def test_without_a_program_the_runner_says_how_to_call_it():
    done = run()
    assert (done.returncode, done.stderr.split()[0]) == (2, "usage:")


@pytest.fixture
def modules():
    yield sys.modules
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        del sys.modules[name]


def test_the_alias_is_opt_in_and_may_be_installed_twice(modules):
    assert "vllm" not in modules
    install_alias()
    install_alias()
    import vllm.sampling_params

    assert vllm.sampling_params.SamplingParams is skipstone.compat.vllm.SamplingParams
    with pytest.raises(ImportError, match=r"ClassificationOutput.*skipstone"):
        from vllm import ClassificationOutput  # noqa: F401


def test_a_script_can_take_its_engine_arguments_from_its_command_line(modules):
    install_alias()
    from vllm import AsyncEngineArgs
    from vllm.utils import FlexibleArgumentParser, random_uuid

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.add_argument("--own-flag")
    parser.set_defaults(model="o/m")
    assert AsyncEngineArgs.from_cli_args(parser.parse_args([])) == AsyncEngineArgs("o/m")
    line = (
        "--model=o/a_b --max_model_len 64 --no-enable-prefix-caching --enforce_eager -tp 1 "
        '--swap-space 0.5 --quantization none --speculative-config {"a":1} --own_flag c_d'
    )
    args = parser.parse_args(line.split())
    assert args.own_flag == "c_d"
    assert AsyncEngineArgs.from_cli_args(args) == AsyncEngineArgs(
        "o/a_b",
        max_model_len=64,
        enable_prefix_caching=False,
        enforce_eager=True,
        swap_space=0.5,
        quantization="none",
        speculative_config={"a": 1},
    )
    assert random_uuid() != random_uuid()


def test_the_alias_never_replaces_a_vllm_that_is_in_use(modules):
    real = modules["vllm"] = types.ModuleType("vllm")
    with pytest.raises(skipstone.ConfigError, match="before any import"):
        install_alias()
    assert modules["vllm"] is real
