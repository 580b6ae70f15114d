"""Download the files of a model that Skipstone reads, and no others, from the Hugging Face Hub."""

import errno
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils.tqdm import tqdm

from skipstone.checkpoint import files
from skipstone.checkpoint.quantized import MANIFEST, QUANTIZED_WEIGHTS
from skipstone.checkpoint.safetensors import INDEX, WEIGHTS, shard_names
from skipstone.errors import ModelError, SkipstoneError
from skipstone.types import Progress

_STAGE = "Downloading"
_WEIGHT_FILES = (QUANTIZED_WEIGHTS, WEIGHTS, INDEX)  # The first that a repository has is used.


def download_model(
    repo: str,
    revision: str,
    cache: Path,
    progress: Progress | None,
    check: Callable[[dict[str, Any]], object] | None,
    with_vision: bool,
) -> Path:
    """Fetch whatever the cache lacks, and return the snapshot's folder."""
    with _translate_errors(repo, revision, cache):
        # The other calls retry for half a minute. This one reports having no network at once.
        HfApi().model_info(repo, revision=revision, timeout=60)
        listing = HfApi().list_repo_tree(repo, revision=revision)
        sizes = {entry.path: entry.size for entry in listing if isinstance(entry, RepoFile)}
        weights = next((name for name in _WEIGHT_FILES if name in sizes), None)
        if weights is None:
            raise files.missing_file_error(repo, WEIGHTS, sizes)
        if files.CONFIG not in sizes:
            raise files.missing_file_error(repo, files.CONFIG, sizes)
        folder = _fetch(repo, revision, files.CONFIG, cache).parent

    config = files.read_config(folder)
    tokenizer = [name for name in files.tokenizer_names(config) if name in sizes][:1]
    if not tokenizer and files.SPECULATOR_KEY not in config:
        raise files.missing_file_error(repo, files.TOKENIZER, sizes)
    if check is not None:
        check(config)

    # The folder is named for the commit, which pins the other files even if the branch moves.
    commit = folder.name
    with _translate_errors(repo, revision, cache):
        if tokenizer == [files.TIKTOKEN]:
            settings = _fetch(repo, commit, files.TOKENIZER_CONFIG, cache)
            if not files.is_tiktoken(files.read_json(settings)):
                raise files.missing_file_error(repo, files.TOKENIZER, sizes)
        shards = [weights]
        if weights == INDEX:
            shards = shard_names(_fetch(repo, commit, weights, cache), with_vision)
        # Weights come last, so that having them all proves that the download was finished.
        extras = (name for name in (*files.EXTRAS, MANIFEST) if name in sizes)
        names = [*tokenizer, *extras, *shards]
        absent = {name: sizes.get(name, 0) for name in names if not (folder / name).is_file()}
        _fetch_all(repo, commit, absent, cache, progress or (lambda *_: None))
    return folder


def download_code(repo: str, commit: str, cache: Path, last: Collection[str]) -> None:
    """Fetch a repository's Python files. Having the `last` modules proves that all have arrived."""
    with _translate_errors(repo, commit, cache):
        listing = HfApi().list_repo_tree(repo, revision=commit)
        names = [entry.path for entry in listing if entry.path.endswith(".py")]
        for name in sorted(names, key=lambda name: name.removesuffix(".py") in last):
            _fetch(repo, commit, name, cache)


def _fetch_all(
    repo: str, commit: str, sizes: Mapping[str, int], cache: Path, progress: Progress
) -> None:
    total, free = sum(sizes.values()), shutil.disk_usage(cache).free
    if total > free:
        raise ModelError(
            f"{repo} needs {total / 1e9:.2f} GB, but the disk of {cache} has {free / 1e9:.2f} GB "
            "free. Free some space, or set HF_HOME to a folder on another disk."
        )
    done = size = 0

    def report(count: int) -> None:
        progress(_STAGE, done + min(count, size), total)

    for name, size in sizes.items():
        _fetch(repo, commit, name, cache, report)
        report(size)
        done += size


def _fetch(
    repo: str, revision: str, name: str, cache: Path, report: Callable[[int], None] = lambda _: None
) -> Path:
    class Bar(tqdm):
        """Draws nothing, and passes on how many of the file's bytes have arrived."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **{**options, "disable": True})  # type: ignore[no-untyped-call]
            self.written = self.received = options.get("initial", 0)

        def update(self, n: float | None = 1) -> None:
            self.written += int(n or 0)
            report(max(self.written, self.received))

        # Xet downloads write in large bursts, and count received bytes apart. Without these two
        # methods the client would open a second bar for them, and the count would jump about.
        def update_transfer(self, n: float | None = 1) -> None:
            self.received += int(n or 0)
            report(max(self.written, self.received))

        def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
            pass

    return Path(hf_hub_download(repo, name, revision=revision, cache_dir=cache, tqdm_class=Bar))


@contextmanager
def _translate_errors(repo: str, revision: str, cache: Path) -> Iterator[None]:
    try:
        yield
    except SkipstoneError:
        raise
    except Exception as error:
        raise _explain(error, repo, revision, cache) from error


def _explain(error: Exception, repo: str, revision: str, cache: Path) -> ModelError:
    """The client raises its own errors, its HTTP library's and the system's; name the cause."""
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    code = error.errno if isinstance(error, OSError) else None
    status = getattr(getattr(error, "response", None), "status_code", None)
    detail = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
    if isinstance(error, errors.GatedRepoError):
        message = f"{repo} is gated. Ask for access on its page on the Hub, then {log_in}."
    elif isinstance(error, errors.RevisionNotFoundError):
        message = f"{repo} has no revision {revision!r}. Name a branch, a tag or a commit."
    elif isinstance(error, errors.RemoteEntryNotFoundError):
        message = f"{repo} lacks a file that it needs ({error.response.url}). Use another revision."
    elif isinstance(error, (errors.RepositoryNotFoundError, errors.HFValidationError)) or (
        status in (401, 403, 404)
    ):
        message = (
            f"{repo} is neither a folder here nor a model on the Hugging Face Hub. Check the "
            f"spelling; if the model is private, {log_in}."
        )
    elif isinstance(error, errors.OfflineModeIsEnabled):
        message = (
            f"{repo} is neither a folder here nor complete in {cache}, and HF_HUB_OFFLINE is set. "
            "Unset it to download the model."
        )
    elif code in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        message = (
            f"The disk of {cache} filled up while downloading {repo}. Free some space, or set "
            "HF_HOME to a folder on another disk."
        )
    elif code in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
        message = f"Cannot write {repo} to {cache} ({detail}). Set HF_HOME to a writable folder."
    else:
        message = (
            f"{repo} is not a folder here, and downloading it failed ({detail}). Check the "
            "connection and start again: the files that have arrived are kept."
        )
    return ModelError(message)
