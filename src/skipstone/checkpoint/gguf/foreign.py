"""Says what a file is, when it was given as a model and does not start as GGUF does."""

import re

from skipstone.checkpoint.files import DOWNLOAD_AGAIN
from skipstone.errors import ModelError

_NAME_THE_FOLDER = "Name the folder that holds the model's config.json and weights."
# The first that matches the start of the file.
_KINDS = {
    rb"\Z": f"is empty. {DOWNLOAD_AGAIN}",
    rb"version https://git-lfs": "is a Git LFS pointer, not the model. Run `git lfs pull` there.",
    rb"lmgg|fmgg|tjgg|algg": (
        "is in GGML, the format that came before GGUF. Choose a GGUF file of the model."
    ),
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": (
        "is a web page, not a model. Download the file itself: on Hugging Face, its address has "
        "/resolve/ in place of /blob/."
    ),
    rb"(?s).{4}\0{4}\{": f"is a safetensors file. {_NAME_THE_FOLDER}",
    rb"PK\x03\x04|\x80[\x02-\x05]": f"is a zip archive or a PyTorch file. {_NAME_THE_FOLDER}",
    rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd": "is compressed. Unpack it first.",
    rb"MZqFpD|jartsr": "is a llamafile. Take the GGUF file out of it with `unzip`.",
    rb"\0{16}": f"starts with zeros, as an unfinished download can. {DOWNLOAD_AGAIN}",
    rb"\s*\{\s*\"": f"is JSON, not a model. {_NAME_THE_FOLDER}",
}


def not_gguf_error(name: str, start: bytes) -> ModelError:
    other = (
        f"is not a GGUF file: it starts with {start[:40]!r}. Name a GGUF file or a model's "
        "folder, or download the model again."
    )
    found = (kind for pattern, kind in _KINDS.items() if re.match(pattern, start[:4096]))
    return ModelError(f"{name} {next(found, other)}")
