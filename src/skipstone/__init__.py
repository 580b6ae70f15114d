"""Skipstone: fast, repeatable LLM inference on CPUs."""

from importlib import import_module

from skipstone.errors import (
    ConfigError,
    EngineError,
    ModelError,
    OutOfMemoryError,
    RequestError,
    SkipstoneError,
)

TYPE_CHECKING = False  # Importing it from `typing` would be most of this module's import time.
if TYPE_CHECKING:
    from skipstone.engine.host.stream import Stream
    from skipstone.llm import LLM
    from skipstone.types import (
        Alternative,
        Capture,
        Choice,
        Completion,
        Constraint,
        Delta,
        SamplingParams,
        StepContext,
        Steps,
        TokenLogprob,
        TokenTrace,
        ToolCall,
        Usage,
    )

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "Alternative",
    "Capture",
    "Choice",
    "Completion",
    "ConfigError",
    "Constraint",
    "Delta",
    "EngineError",
    "ModelError",
    "OutOfMemoryError",
    "RequestError",
    "SamplingParams",
    "SkipstoneError",
    "StepContext",
    "Steps",
    "Stream",
    "TokenLogprob",
    "TokenTrace",
    "ToolCall",
    "Usage",
]

if not TYPE_CHECKING:  # A type checker would let any misspelt name through.

    def __getattr__(name):
        # On first use, so that `skipstone --help` does not wait for NumPy and the kernels.
        if name not in __all__:
            raise AttributeError(f"module 'skipstone' has no attribute {name!r}")
        home = {"LLM": "llm", "Stream": "engine.host.stream"}.get(name, "types")
        return getattr(import_module(f"skipstone.{home}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
