"""Streams from vLLM's async engine as GLM-4's terminal demo does, and prints each text."""

import asyncio
import json
import sys

from vllm import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from vllm.lora.request import LoRARequest  # noqa: F401

model, prompt, spelling = sys.argv[1:]
settings = {"n": 1, "best_of": 1, "temperature": 0, "max_tokens": 12, "skip_special_tokens": True}
options = {"tokenizer": model, "dtype": "bfloat16", "disable_log_requests": True}
if spelling == "old":
    options |= {"worker_use_ray": True, "engine_use_ray": False, "trust_remote_code": True}
    settings |= {"use_beam_search": False, "length_penalty": 1, "early_stopping": False}
else:
    options |= {"enable_lora": False}

engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model=model, **options))  # No loop yet.


async def main():
    given = {"inputs" if spelling == "old" else "prompt": prompt}
    outputs = engine.generate(sampling_params=SamplingParams(**settings), request_id="7", **given)
    print(json.dumps([output.outputs[0].text async for output in outputs]))


asyncio.run(main())
