"""Modules named as vLLM's, which hold this package's classes."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from skipstone.errors import ConfigError

# Scripts choose their spelling by it, and the newest spelling works here.
_VERSION = "0.35.0+skipstone"

_POOLING_OUTPUTS = (
    "EmbeddingOutput EmbeddingRequestOutput PoolingOutput PoolingRequestOutput ScoringOutput "
    "ScoringRequestOutput"
)
# Where vLLM keeps or has kept each name. A package comes before its modules.
_HOMES = {
    "vllm": "LLM AsyncEngineArgs AsyncLLMEngine CompletionOutput EngineArgs LLMEngine "
    f"PoolingParams RequestOutput SamplingParams TextPrompt TokensPrompt {_POOLING_OUTPUTS}",
    "vllm.beam_search": "BeamSearchOutput BeamSearchSequence",
    "vllm.engine": "",
    "vllm.engine.arg_utils": "AsyncEngineArgs EngineArgs",
    "vllm.engine.async_llm_engine": "AsyncEngineArgs AsyncLLMEngine",
    "vllm.engine.llm_engine": "EngineArgs LLMEngine",
    "vllm.entrypoints": "",
    "vllm.entrypoints.llm": "LLM",
    "vllm.inputs": "TextPrompt TokensPrompt",
    "vllm.inputs.data": "TextPrompt TokensPrompt",
    "vllm.logprobs": "Logprob",
    "vllm.lora": "",
    "vllm.lora.request": "LoRARequest",
    "vllm.outputs": f"CompletionOutput RequestOutput {_POOLING_OUTPUTS}",
    "vllm.pooling_params": "PoolingParams",
    "vllm.sampling_params": "BeamSearchParams GuidedDecodingParams RequestOutputKind "
    "SamplingParams StructuredOutputsParams",
    "vllm.sequence": "Logprob",
    "vllm.utils": "FlexibleArgumentParser random_uuid",
    "vllm.utils.argparse_utils": "FlexibleArgumentParser",
    "vllm.v1": "",
    "vllm.v1.engine": "",
    "vllm.v1.engine.async_llm": "AsyncLLM",
    "vllm.v1.engine.llm_engine": "LLMEngine",
}


def install_alias() -> None:
    """Make `import vllm` give this package, for the rest of the process."""
    if present := sys.modules.get("vllm"):
        if getattr(present, "__version__", None) == _VERSION:
            return
        raise ConfigError(
            "vLLM itself has been imported already. Call `install_alias()` before any import of "
            "`vllm`."
        )
    source = sys.modules[__name__.rpartition(".")[0]]
    for path, names in _HOMES.items():
        # Each is a package with nowhere to search, so no part of an installed vLLM can mix in.
        module = module_from_spec(ModuleSpec(path, None, origin=source.__file__, is_package=True))
        module.__file__ = source.__file__  # "Cannot import name" then shows who was asked.
        vars(module).update({name: getattr(source, name) for name in names.split()})
        parent, _, child = path.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
        sys.modules[path] = module
    vars(sys.modules["vllm"])["__version__"] = _VERSION
