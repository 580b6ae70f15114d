"""What programs may rely on in `skipstone.compat.vllm`. Add to these lists, but never remove."""

import dataclasses
import inspect

import pytest

from skipstone.compat import vllm
from tests.test_public_surface import spell

FIELDS = {
    "BeamSearchOutput": "sequences",
    "BeamSearchParams": "beam_width max_tokens ignore_eos=False temperature=0.0 "
    "length_penalty=1.0 include_stop_str_in_output=False",
    "BeamSearchSequence": "tokens logprobs cum_logprob text finish_reason stop_reason",
    "CompletionOutput": "index text token_ids cumulative_logprob logprobs "
    "finish_reason=None stop_reason=None",
    "EngineArgs": "model tokenizer=None revision=None dtype=auto quantization=None "
    "max_model_len=None max_num_seqs=None max_num_batched_tokens=None "
    "kv_cache_memory_bytes=None enable_prefix_caching=None "
    "speculative_config=None generation_config=auto seed=0 "
    "backend=auto device=auto trust_remote_code=False enable_lora=False "
    "max_lora_rank=None max_loras=1 max_cpu_loras=None allowed_media_domains=None "
    "allowed_local_media_path= limit_mm_per_prompt=None language_model_only=False "
    "max_image_tokens=None tensor_parallel_size=1 "
    "pipeline_parallel_size=1 data_parallel_size=1 "
    "distributed_executor_backend=None "
    "enable_chunked_prefill=None enable_log_requests=False "
    "skip_tokenizer_init=False "
    "tokenizer_mode=auto config_format=auto load_format=auto kv_cache_dtype=auto "
    "task=auto runner=auto convert=auto hf_overrides=None cpu_offload_gb=0 "
    "gpu_memory_utilization=0.9 swap_space=4 "
    "enforce_eager=False fully_sharded_loras=False lora_dtype=auto lora_extra_vocab_size=256 "
    "worker_use_ray=False engine_use_ray=False "
    "disable_log_requests=False disable_log_stats=False",
    "EmbeddingOutput": "embedding",
    "PoolingOutput": "data",
    "PoolingParams": "truncate_prompt_tokens=None dimensions=None use_activation=None "
    "normalize=None activation=None softmax=None task=None",
    "PoolingRequestOutput": "request_id outputs prompt_token_ids num_cached_tokens=0 finished=True",
    "ScoringOutput": "score",
    "Logprob": "logprob rank=None decoded_token=None",
    "LoRARequest": "lora_name lora_int_id lora_path= base_model_name=None load_inplace=False "
    "lora_local_path=None is_3d_lora_weight=False",
    "RequestOutput": "request_id prompt prompt_token_ids prompt_logprobs outputs "
    "finished num_cached_tokens=None metrics=None lora_request=None",
    "SamplingParams": "n=1 presence_penalty=0.0 frequency_penalty=0.0 "
    "repetition_penalty=1.0 temperature=1.0 top_p=1.0 top_k=0 min_p=0.0 "
    "seed=None stop=None stop_token_ids=None ignore_eos=False "
    "max_tokens=16 min_tokens=0 logprobs=None prompt_logprobs=None "
    "detokenize=True skip_special_tokens=True "
    "spaces_between_special_tokens=True "
    "include_stop_str_in_output=False "
    "output_kind=RequestOutputKind.CUMULATIVE logit_bias=None "
    "allowed_token_ids=None bad_words=None truncate_prompt_tokens=None "
    "structured_outputs=None extra_args=None best_of=None "
    "use_beam_search=False length_penalty=1.0 early_stopping=False "
    "guided_decoding=None logits_processors=None",
    "StructuredOutputsParams": "json=None regex=None choice=None grammar=None json_object=None "
    "structural_tag=None whitespace_pattern=None "
    "disable_any_whitespace=False",
}
FIELDS["AsyncEngineArgs"] = FIELDS["EngineArgs"]
FIELDS["EmbeddingRequestOutput"] = FIELDS["ScoringRequestOutput"] = FIELDS["PoolingRequestOutput"]
FIELDS["GuidedDecodingParams"] = FIELDS["StructuredOutputsParams"]

MEMBERS = {
    "LLM": {
        "__init__": "(self, model, **engine_args)",
        "beam_search": "(self, prompts, params, lora_request=None, *, use_tqdm=False, "
        "**unsupported)",
        "chat": "(self, messages, sampling_params=None, use_tqdm=True, lora_request=None, *, "
        "chat_template=None, chat_template_content_format='auto', "
        "add_generation_prompt=True, continue_final_message=False, "
        "tools=None, chat_template_kwargs=None, **unsupported)",
        "generate": "(self, prompts=None, sampling_params=None, prompt_token_ids=None, "
        "*, use_tqdm=True, lora_request=None, priority=None, **unsupported)",
        "embed": "(self, prompts, *, pooling_params=None, **options)",
        "encode": "(self, prompts, pooling_params=None, *, pooling_task=None, use_tqdm=True, "
        "truncate_prompt_tokens=None, tokenization_kwargs=None, **unsupported)",
        "score": "(self, data_1, data_2, /, *, pooling_params=None, use_tqdm=True, "
        "truncate_prompt_tokens=None, tokenization_kwargs=None, **unsupported)",
        "llm_engine": "property",
        "get_default_sampling_params": "(self)",
        "get_tokenizer": "(self)",
    },
    "LLMEngine": {
        "__init__": "(self, engine_args)",
        "add_lora": "(self, lora_request)",
        "list_loras": "(self)",
        "remove_lora": "(self, lora_id)",
        "abort_request": "(self, request_id)",
        "add_request": "(self, request_id, prompt=None, params=None, *, lora_request=None, "
        "priority=0, "
        "inputs=None, sampling_params=None, **unsupported)",
        "from_engine_args": "(engine_args)",
        "get_model_config": "(self)",
        "get_num_unfinished_requests": "(self)",
        "get_tokenizer": "(self)",
        "has_unfinished_requests": "(self)",
        "model_config": "property",
        "shutdown": "(self)",
        "step": "(self)",
        "tokenizer": "property",
    },
    "AsyncLLMEngine": {
        "__init__": "(self, engine_args)",
        "abort": "async (self, request_id)",
        "add_lora": "async (self, lora_request)",
        "list_loras": "async (self)",
        "remove_lora": "async (self, lora_id)",
        "check_health": "async (self)",
        "from_engine_args": "(engine_args)",
        "generate": "(self, prompt=None, sampling_params=None, request_id='', *, "
        "lora_request=None, priority=0, inputs=None, **unsupported)",
        "get_model_config": "async (self)",
        "get_tokenizer": "async (self)",
        "model_config": "property",
        "shutdown": "(self)",
        "tokenizer": "property",
    },
}
MEMBERS["AsyncLLM"] = MEMBERS["AsyncLLMEngine"]

OTHERS = {"RequestOutputKind", "TextPrompt", "TokensPrompt", "install_alias"}
OTHERS |= {"FlexibleArgumentParser", "random_uuid"}


def test_the_names():
    assert sorted(vllm.__all__) == sorted({*FIELDS, *MEMBERS, *OTHERS})


@pytest.mark.parametrize("name", FIELDS)
def test_the_fields_and_their_defaults(name):
    found = [
        field.name + ("" if field.default is dataclasses.MISSING else f"={field.default}")
        for field in dataclasses.fields(getattr(vllm, name))
    ]
    assert found == FIELDS[name].split()


@pytest.mark.parametrize("name", MEMBERS)
def test_the_methods_and_properties(name):
    members = inspect.getmembers(getattr(vllm, name))
    found = {key: spell(member) for key, member in members if key[0] != "_" or key == "__init__"}
    assert found == MEMBERS[name]
