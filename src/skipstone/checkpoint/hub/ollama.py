"""Ollama's store of models, which is only ever read.

A manifest lists a model's layers, and each layer is a blob that is named for its digest.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, Self

from skipstone.checkpoint.files import OPENING_MESSAGES_KEY
from skipstone.checkpoint.hub.names import OllamaName, parse_ollama_name
from skipstone.errors import ModelError

SERVICE_STORE = "/usr/share/ollama/.ollama/models"  # That of the service on Linux.

_LAYER_PREFIX = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_MAX_TEXT_BYTES = 16 * 2**20  # Of a manifest, or of a layer other than the weights.
_SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
_SAMPLING |= {"repeat_penalty": "repetition_penalty", "stop": "stop_strings"}
_HANDLED_LAYERS = {"model", "params", "system", "messages", "license", "template", "prompt"}
_LISTED_NAMES = 10


def stores() -> list[Path]:
    """Where a model is looked for, in order."""
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip(" \"'"):
        return [Path(os.path.expanduser(chosen)).absolute()]  # noqa: PTH111
    return [Path(os.path.expanduser(s)) for s in ("~/.ollama/models", SERVICE_STORE)]  # noqa: PTH111


def stored_names() -> dict[OllamaName, Path]:
    """Each model's name, and the store that holds it."""
    found: dict[OllamaName, Path] = {}
    for store in stores():
        with suppress(OSError):
            for file in sorted(store.glob("manifests/*/*/*/*")):
                name = parse_ollama_name("{}/{}/{}:{}".format(*file.parts[-4:]))
                if name and astuple(name) == file.parts[-4:] and file.is_file():
                    found.setdefault(name, store)
    return found


def stored_name(name: OllamaName) -> OllamaName | None:
    """The name as the store spells it. Ollama ignores case."""
    alike = [each for each in stored_names() if str(each).lower() == str(name).lower()]
    return name if name in alike else next(iter(alike), None)


@dataclass(frozen=True)
class OllamaModel:
    name: OllamaName
    layers: dict[str, list[Path]]  # The blobs of each kind, such as "model" or "params".

    @classmethod
    def find(cls, wanted: OllamaName) -> Self:
        name, names = stored_name(wanted), stored_names()
        if name not in names:
            raise _not_found(wanted, list(names))
        return cls.read(name, names[name])

    @classmethod
    def read(cls, name: OllamaName, store: Path) -> Self:
        file = store.joinpath("manifests", *astuple(name))
        manifest = _parse_json(file, name)
        if not isinstance(manifest, dict) or "layers" not in manifest:
            raise _damaged(name, file, "it lists no layers")
        listed = manifest["layers"] or []  # A model in Ollama's cloud has null.
        layers: dict[str, list[Path]] = {}
        for layer in listed if isinstance(listed, list) else [None]:
            match layer:
                case {"mediaType": str(kind), "digest": str(text)} if _DIGEST.fullmatch(text):
                    blob = store / "blobs" / f"sha256-{text[7:]}"
                    layers.setdefault(kind.removeprefix(_LAYER_PREFIX), []).append(blob)
                case _:
                    raise _damaged(name, file, "a layer lacks a media type or a SHA-256 digest")
        return cls(name, layers)

    def weights(self) -> Path:
        """The GGUF file, unless that alone would not be the model that Ollama runs."""
        blobs = self.layers.get("model", [])
        if not self.layers:
            raise ModelError(
                f"{self.name} has no weights on this machine, as with a model that runs in "
                "Ollama's cloud. Pull one that runs locally."
            )
        if len(blobs) != 1:
            form = f"{len(blobs)} GGUF files" if blobs else "a form other than GGUF"
            raise ModelError(
                f"{self.name} is stored as {form}, and Skipstone reads Ollama's models of one GGUF "
                "file. Pull another tag, or name the model on the Hugging Face Hub."
            )
        if "adapter" in self.layers:
            raise ModelError(
                f"{self.name} has an ADAPTER in GGUF form, which Skipstone cannot apply, and "
                "without it this is another model. Name the adapter's original PEFT folder, or "
                "merge it into its base with llama-export-lora."
            )
        if not os.path.lexists(blobs[0]):
            raise _damaged(self.name, blobs[0], "the weights are missing")
        return blobs[0]

    def generation_config(self) -> dict[str, Any]:
        """The Modelfile's PARAMETER, SYSTEM and MESSAGE lines, as generation_config.json's keys."""
        params = self._params()
        config = {ours: params[theirs] for theirs, ours in _SAMPLING.items() if theirs in params}
        if config.get("repetition_penalty") == 0 or params.get("repeat_last_n") == 0:
            config["repetition_penalty"] = 1.0  # Both turn the penalty off.
        if messages := list(self._opening_messages()):
            config[OPENING_MESSAGES_KEY] = messages
        return config

    def unused_parts(self, has_template: bool) -> Iterator[str]:
        """Warnings that name whatever Ollama would apply and Skipstone does not."""
        if not has_template:
            yield (
                f"{self.name} has no Jinja chat template in its GGUF file, and Skipstone cannot "
                "run Ollama's Go templates. It completes text; to chat, serve it with "
                "--chat-template, or name a GGUF file from the Hub."
            )
        elif self.layers.keys() & {"template", "prompt"}:
            yield f"{self.name} uses its Jinja chat template, not Ollama's TEMPLATE."
        unused = [f"parameter {name[:40]!a}" for name in self._params() if name not in _SAMPLING]
        unused += [f"layer {kind[:60]!a}" for kind in self.layers if kind not in _HANDLED_LAYERS]
        if unused:
            more = " and others" if len(unused) > _LISTED_NAMES else ""
            yield f"{self.name} runs without its {', '.join(unused[:_LISTED_NAMES])}{more}."

    def _params(self) -> dict[str, Any]:
        params: dict[str, Any] = {}
        for blob in self.layers.get("params", []):
            if not isinstance(layer := _parse_json(blob, self.name), dict):
                raise _damaged(self.name, blob, "its parameters are not a JSON object")
            params |= {name: value for name, value in layer.items() if value is not None}
        return params

    def _opening_messages(self) -> Iterator[dict[str, str]]:
        for blob in self.layers.get("system", [])[-1:]:
            if text := _read(blob, self.name).decode(errors="replace"):
                yield {"role": "system", "content": text}
        for blob in self.layers.get("messages", [])[-1:]:
            messages = _parse_json(blob, self.name)
            for message in messages if isinstance(messages, list) else [None]:
                match message:
                    case {"role": "system" | "user" | "assistant" as role, "content": str(text)}:
                        yield {"role": role, "content": text}
                    case _:
                        raise _damaged(self.name, blob, "a message lacks its role or its content")


def _read(file: Path, name: OllamaName) -> bytes:
    try:
        with file.open("rb") as stream:
            data = stream.read(_MAX_TEXT_BYTES + 1)
    except PermissionError as error:
        raise ModelError(f"You may not read {file}. {_permission_remedy()}") from error
    except OSError as error:
        raise _damaged(name, file, error.strerror or "it cannot be read") from error
    if len(data) > _MAX_TEXT_BYTES:
        raise _damaged(name, file, f"it is larger than {_MAX_TEXT_BYTES // 2**20} MiB")
    return data


def _parse_json(file: Path, name: OllamaName) -> Any:
    try:
        return json.loads(_read(file, name))
    except (ValueError, RecursionError) as error:
        raise _damaged(name, file, f"it is not valid JSON: {error}") from error


def _damaged(name: OllamaName, file: Path, how: str) -> ModelError:
    return ModelError(f"{name} is damaged at {file} ({how}). {_pull_it(name)}, or create it again.")


def _not_found(name: OllamaName, names: list[OllamaName]) -> ModelError:
    for store in stores():
        try:
            next((store / "manifests").iterdir(), None)
        except PermissionError:
            return ModelError(f"You may not read Ollama's store, {store}. {_permission_remedy()}")
        except OSError:
            continue
    if not names:
        return ModelError(
            f"Ollama has no models in {' or '.join(map(str, stores()))}. {_pull_it(name)}, or set "
            "OLLAMA_MODELS to the folder that holds `manifests` and `blobs`."
        )
    nearest = sorted(names, key=lambda each: each.model.lower() != name.model.lower())
    listed = ", ".join(map(str, nearest[:_LISTED_NAMES]))
    return ModelError(
        f"{name} is not in Ollama's store. {_pull_it(name)}, or name one of {listed}."
    )


def _pull_it(name: OllamaName) -> str:
    return f"Run `ollama pull {str(name).partition(':')[2]}`"


def _permission_remedy() -> str:
    return "Join the service's group (`sudo usermod -aG ollama $USER`), and log in again."
