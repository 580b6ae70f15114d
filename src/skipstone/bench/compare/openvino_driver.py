"""Runs OpenVINO GenAI for a comparison. A script for that peer's own Python, without Skipstone."""

import argparse
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

_KV_CACHE_STEP = 32  # Tokens in one of OpenVINO's KV cache blocks.
_WARM_UP_TOKENS = 512  # A longer prompt is not run twice.


def convert(args: argparse.Namespace) -> None:
    """OpenVINO saves a converted model beside its GGUF file, so it is given a link to the file."""
    args.model.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.model.parent) as scratch:
        (folder := Path(scratch, "model")).mkdir()
        (link := folder / "model.gguf").symlink_to(args.gguf)
        import_module("openvino_genai").LLMPipeline(link, "CPU", enable_save_ov_model=True)
        link.unlink()
        folder.rename(args.model)


def time_steps(args: argparse.Namespace) -> None:
    """Prints a row of llama-batched-bench's table."""
    genai, tensor = import_module("openvino_genai"), import_module("openvino").Tensor
    config = genai.SchedulerConfig()
    config.max_num_batched_tokens = args.npl * max(args.npp, 16)  # All prompts in the first step.
    config.num_kv_blocks = args.npl * ((args.npp + args.ntg) // _KV_CACHE_STEP + 2)
    config.enable_prefix_caching = False
    pipeline = genai.ContinuousBatchingPipeline(args.model, config, "CPU", _properties(args))
    random = np.random.default_rng(0)

    def run(first_id: int, prompt_tokens: int, steps: int) -> tuple[float, float]:
        sampling = genai.GenerationConfig(max_new_tokens=steps + 1, ignore_eos=True)
        prompts = random.integers(100, 1000, (args.npl, 1, prompt_tokens))
        replies = [
            pipeline.add_request(first_id + index, tensor(prompt), sampling)
            for index, prompt in enumerate(prompts)
        ]
        times = [time.perf_counter()]
        while pipeline.has_non_finished_requests():
            pipeline.step()
            times.append(time.perf_counter())
        lengths = {len(reply.read_all()[0].generated_ids) for reply in replies}
        if lengths != {steps + 1} or len(times) != steps + 2:
            sys.exit(f"It made {lengths} tokens in {len(times) - 1} steps, not {steps + 1}.")
        return times[1] - times[0], times[-1] - times[1]

    # A warm-up: OpenVINO compiles kernels and allocates for each new shape, in every process.
    run(0, min(args.npp, _WARM_UP_TOKENS), min(args.ntg, 2))
    prompt_s, decode_s = run(args.npl, args.npp, args.ntg)
    rates = args.npl * args.npp / prompt_s, args.ntg and args.npl * args.ntg / decode_s
    row = args.npp, args.ntg, args.npl, "-", prompt_s, rates[0], decode_s, rates[1]
    print("", *row, "", sep="|")


def predict(args: argparse.Namespace) -> None:
    """Writes the logits of each window's last rows, as consecutive arrays."""
    core = import_module("openvino").Core()
    model = core.compile_model(args.model / "openvino_model.xml", "CPU", _properties(args))
    request = model.create_infer_request()
    with args.logits.open("wb") as stream:
        for window in np.load(args.tokens).astype(np.int64)[:, None]:
            request.reset_state()
            inputs = {
                "input_ids": window,
                "attention_mask": np.ones_like(window),
                "position_ids": np.arange(window.size)[None],
                "beam_idx": np.zeros(1, np.int32),
            }
            np.save(stream, request.infer(inputs)["logits"][0, -args.rows :])


def _properties(args: argparse.Namespace) -> dict[str, Any]:
    # Without hyper-threading, OpenVINO may count two virtual cores as one.
    return {"INFERENCE_NUM_THREADS": args.threads, "ENABLE_HYPER_THREADING": True}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--model", type=Path, required=True)
    actions = parser.add_subparsers(required=True)
    for name, action, arguments in (
        ("convert", convert, {"gguf": Path}),
        ("time", time_steps, {"-npp": int, "-ntg": int, "-npl": int}),
        ("predict", predict, {"tokens": Path, "rows": int, "logits": Path}),
    ):
        command = actions.add_parser(name)
        command.set_defaults(action=action)
        for argument, kind in arguments.items():
            command.add_argument(argument, type=kind)
    args = parser.parse_args()
    # OpenVINO reports its use unless this module cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    args.action(args)


if __name__ == "__main__":
    main()
