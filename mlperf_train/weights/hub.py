"""Download from the Hugging Face Hub only the weights that transformers would load."""

import errno
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError

from mlperf_train.errors import InputError, first_line
from mlperf_train.host.cache import entry_for, write_entry
from mlperf_train.weights.checkpoint import Checkpoint
from mlperf_train.weights.folder import ADAPTER_CONFIG, parts_of, refuse_adapter, standard_checkpoint, standard_names

_VOCABULARIES = ["tokenizer.json", "vocab.txt", "vocab.json"]
_SMALL_FILES = [ADAPTER_CONFIG, "preprocessor_config.json", "processor_config.json", "merges.txt"]
_SMALL_FILES += ["tokenizer_config.json", "chat_template.jinja", "chat_template.json"]
_DOWNLOADS_AT_ONCE = 8
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES)


def from_hub(name: str, advice: str) -> Checkpoint:
    """Use a complete copy in the Hub's cache without a request, so that the weights never change between runs."""
    if (cached := cached_weights(name)) and _is_complete(cached.location):
        return cached
    try:
        return _download(name, advice)
    except InputError:
        raise
    except Exception as error:  # The Hub's client passes on the errors of whichever HTTP library it uses.
        raise InputError(_explanation(error, name, advice)) from error


def cached_weights(name: str) -> Checkpoint | None:
    """Return the model if the Hub's cache has its config and weights. It may lack a vocabulary."""
    with suppress(OSError, ValueError, InputError):
        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            return standard_checkpoint(Path(config).parent)
    return None


def _is_complete(snapshot: Path) -> bool:
    """Another program may have fetched only the weights. If we fetched them, the Hub has no vocabulary for them."""
    return any((snapshot / file).exists() for file in _VOCABULARIES) or _download_record(snapshot).exists()


def _download_record(snapshot: Path) -> Path:
    return entry_for("hub", [snapshot / "config.json"])


def _download(name: str, advice: str) -> Checkpoint:
    listed = {file.rfilename for file in model_info(name).siblings or []}
    first = next((file for file in ("config.json", ADAPTER_CONFIG) if file in listed), None)
    if first is None:
        raise InputError(f"MODEL={name} has no config.json. {advice}")
    folder = Path(hf_hub_download(name, first)).parent  # The folder's name is the commit hash.

    def fetch(files: Iterable[str]) -> None:
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            wanted = filter(listed.__contains__, files)
            list(pool.map(lambda file: hf_hub_download(name, file, revision=folder.name), wanted))

    fetch(_SMALL_FILES + _VOCABULARIES)
    refuse_adapter(folder)
    names = standard_names(folder)
    if entry := next(filter(listed.__contains__, names), None):
        fetch([entry])
        fetch(part.relative_to(folder).as_posix() for part in parts_of(folder / entry))
    if checkpoint := standard_checkpoint(folder):
        write_entry(_download_record(folder), b"")
        return checkpoint
    raise InputError(f"MODEL={name} has none of {', '.join(names)}. {advice}")


def _explanation(error: Exception, name: str, advice: str) -> str:
    if isinstance(error, OSError) and error.errno in _UNWRITABLE:
        return f"cannot write MODEL={name} to the Hugging Face cache: {error.strerror}. HF_HOME chooses another folder."
    refusal = (error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None) or error
    status = getattr(getattr(refusal, "response", None), "status_code", None)
    if status in (401, 403, 404) or isinstance(refusal, ValueError):
        message = f"MODEL={name} is not a path, and the Hugging Face Hub does not have it or refuses it"
        return f"{message} ({first_line(refusal)}). {advice}"
    return f"cannot reach the Hugging Face Hub to download MODEL={name} ({first_line(refusal)})"
