"""Steps vLLM's engine as GLM-4's client does, and prints each text that it sees."""

import json
import sys

from vllm import EngineArgs, LLMEngine, SamplingParams

model, prompt, spelling = sys.argv[1:]
settings = {"n": 1, "best_of": 1, "top_p": 1, "top_k": -1, "length_penalty": 1, "temperature": 0}
settings |= {"max_tokens": 12, "stop_token_ids": [151329, 151336, 151338]}
options = {"tensor_parallel_size": 1, "dtype": "bfloat16", "gpu_memory_utilization": 0.6}
if spelling == "old":
    options |= {"trust_remote_code": True, "enforce_eager": True, "worker_use_ray": False}
    settings |= {"use_beam_search": False, "early_stopping": False, "ignore_eos": False}
    settings |= {"logprobs": None, "prompt_logprobs": None}

engine = LLMEngine.from_engine_args(EngineArgs(model=model, **options))
given = {"inputs" if spelling == "old" else "prompt": prompt}
engine.add_request(request_id="1717.25", params=SamplingParams(**settings), **given)
texts = []
while engine.has_unfinished_requests():
    texts += [output.outputs[0].text for output in engine.step()]
print(json.dumps(texts))
