"""vLLM's Python API, in its old and new spellings, on Skipstone's engine.

Import it in place of `vllm`, or run an unedited script with
`python -m skipstone.compat.vllm script.py`.
"""

from skipstone.compat.vllm._alias import install_alias
from skipstone.compat.vllm._args import AsyncEngineArgs, EngineArgs
from skipstone.compat.vllm._engines import AsyncLLM, AsyncLLMEngine, LLMEngine
from skipstone.compat.vllm._inputs import TextPrompt, TokensPrompt
from skipstone.compat.vllm._llm import LLM
from skipstone.compat.vllm._lora import LoRARequest
from skipstone.compat.vllm._outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    Logprob,
    RequestOutput,
)
from skipstone.compat.vllm._params import (
    BeamSearchParams,
    GuidedDecodingParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from skipstone.compat.vllm._pooling import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PoolingOutput,
    PoolingParams,
    PoolingRequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from skipstone.compat.vllm._utils import FlexibleArgumentParser, random_uuid

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "FlexibleArgumentParser",
    "GuidedDecodingParams",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "install_alias",
    "random_uuid",
]
