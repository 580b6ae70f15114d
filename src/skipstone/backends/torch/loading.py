"""From a checkpoint to a model of transformers, with no pickle run and no code run unasked."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from numpy.typing import NDArray
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import logging as hf_logging

from skipstone.checkpoint.files import DOWNLOAD_AGAIN
from skipstone.checkpoint.finetuned import unwrap
from skipstone.checkpoint.hub import fetch_code
from skipstone.checkpoint.pytorch.source import PickleSource
from skipstone.checkpoint.reader import Checkpoint
from skipstone.checkpoint.safetensors import SafetensorsSource
from skipstone.errors import ConfigError, ModelError, OutOfMemoryError, SkipstoneError
from skipstone.load_options import Device
from skipstone.machine import available_memory_bytes

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_target_positions")
_DEFAULT_CONTEXT = 2048  # For a model that names no limit, as ALiBi and recurrent ones may not.
# Both are named, since config.json could otherwise ask for kernels from the Hub.
_OWN_KERNELS = {"attn_implementation": "eager", "experts_implementation": "eager"}


def check_architecture(config: Mapping[str, Any], trust_remote_code: bool) -> None:
    kind, code = config.get("model_type"), config.get("auto_map")
    built_in = isinstance(kind, str) and kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if config.get("is_encoder_decoder") or not (built_in or "AutoModelForCausalLM" in str(code)):
        raise ModelError(
            f"The architecture {kind!r} is not a causal language model in transformers "
            f"{transformers.__version__}. Choose another model, or upgrade transformers."
        )
    if not (built_in or trust_remote_code):
        raise ModelError(
            f"The architecture {kind!r} needs the Python files that come with the model. If you "
            "trust them to run on this machine, start with --trust-remote-code "
            "(`trust_remote_code=True` in Python)."
        )


def open_device(name: Device) -> torch.device:
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if name == "auto":
        return torch.device(next((kind for kind in found if found[kind]), "cpu"))
    if not found.get(name, True):
        raise ConfigError(
            f"torch {torch.__version__} finds no {name} device. Install a build of torch for it, "
            "or leave `device` out."
        )
    return torch.device(name)


def free_bytes(device: torch.device) -> int:
    # An Apple GPU shares the machine's memory.
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory_bytes()


def load_network(
    checkpoint: Checkpoint, device: torch.device, trust_remote_code: bool, free: int
) -> Any:
    """The model on its device, with its own plain attention, which later checks compare with."""
    if "transformers_weights" in checkpoint.config:  # It may name a pickle.
        raise ModelError(
            f"The config.json in {checkpoint.folder} names weights of its own choice. Remove its "
            "key transformers_weights."
        )
    if (size := checkpoint.file_bytes) > free:
        raise OutOfMemoryError(
            f"This model's weights take {size / 1e6:,.0f} MB, but only {free / 1e6:,.0f} MB of "
            "memory is available. Free some, or choose a smaller model."
        )
    # A model that is too large to widen at once is read as stored, and widened layer by layer.
    wide = device.type == "cpu" and 3 * size < free
    if trust_remote_code:
        fetch_code(checkpoint.folder, checkpoint.config)
    with translate_errors(f"transformers cannot load {checkpoint.folder}"):
        network, found = _loader(checkpoint, trust_remote_code)(
            dtype=torch.float32 if wide else "auto",
            trust_remote_code=trust_remote_code,
            local_files_only=not trust_remote_code,
            use_safetensors=True,
            weights_only=True,
            ignore_mismatched_sizes=True,  # To name the tensor, below.
            output_loading_info=True,
            **_OWN_KERNELS,
        )
        # transformers fills these with random numbers.
        for name in sorted(found["missing_keys"]):
            raise ModelError(
                f"The checkpoint in {checkpoint.folder} has no tensor {name}. {DOWNLOAD_AGAIN}"
            )
        for name, *_ in sorted(found["mismatched_keys"]):
            raise ModelError(
                f"The tensor {name} in {checkpoint.folder} does not have the shape that "
                "config.json implies. Undo any edit to config.json, or download the model again."
            )
        if any(".weight_scale" in name for name in found["unexpected_keys"]):
            raise ModelError(
                f"The weights in {checkpoint.folder} are quantized, and only the native back end "
                "runs quantized weights. Use the model's original checkpoint on PyTorch."
            )
        return network.to(device).eval().requires_grad_(False)


def _loader(checkpoint: Checkpoint, trust_remote_code: bool) -> Callable[..., Any]:
    """`from_pretrained`, on the folder or else on tensors that Skipstone reads for it.

    Skipstone reads pickles, so that torch never does, and names that a training wrapper changed.
    """
    auto: Any = transformers.AutoModelForCausalLM  # Its types leave out `output_loading_info`.
    source = checkpoint.tensors
    if not isinstance(source, SafetensorsSource):
        return partial(auto.from_pretrained, checkpoint.folder)
    tensors = unwrap(source.stored)
    if not isinstance(source, PickleSource) and tensors.keys() == source.stored.keys():
        return partial(auto.from_pretrained, checkpoint.folder)
    config = transformers.AutoConfig.from_pretrained(
        checkpoint.folder,
        trust_remote_code=trust_remote_code,
        local_files_only=not trust_remote_code,
    )
    with torch.device("meta"):  # Only to learn which class and config transformers chooses.
        empty = auto.from_config(config, trust_remote_code=trust_remote_code, **_OWN_KERNELS)
    values = {stored: _to_torch(source.load(stored)) for stored in set(tensors.values())}
    state = {name: values[stored] for name, stored in tensors.items()}
    return partial(type(empty).from_pretrained, None, config=empty.config, state_dict=state)


def _to_torch(array: NDArray[Any]) -> torch.Tensor:
    """Through its bytes, since torch does not know NumPy's bfloat16."""
    data = torch.from_numpy(array.reshape(-1).view("u1"))
    return data.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def max_context(config: Any, max_model_len: int | None) -> int:
    """The most positions that the model can take."""
    limits = (getattr(config, key, None) for key in _CONTEXT_KEYS)
    default = max_model_len or _DEFAULT_CONTEXT
    context = next((n for n in limits if type(n) is int and n > 0), default)
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *rope.values()):  # Some have one set for each kind of layer.
        # Past this length LongRoPE changes the angles of every position in the pass, so cached
        # keys and batch mates would turn wrong.
        if isinstance(settings, Mapping) and settings.get("rope_type") == "longrope":
            context = min(context, settings["original_max_position_embeddings"])
    return int(context)


@contextmanager
def translate_errors(failure: str) -> Iterator[None]:
    """Keep transformers quiet, and make one line of whatever it or a model's code raises."""
    level, bars = hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity(logging.CRITICAL)
    hf_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    except SkipstoneError:
        raise
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise OutOfMemoryError(
            f"{failure}: memory ran out. Free some, or choose a smaller model or KV cache."
        ) from error
    except Exception as error:
        raise ModelError(
            f"{failure} ({one_line(error)}). Check that the model runs in transformers "
            f"{transformers.__version__} itself, or choose another."
        ) from error
    finally:
        hf_logging.set_verbosity(level)
        if bars:
            hf_logging.enable_progress_bar()  # type: ignore[no-untyped-call]


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}"
