"""The Hugging Face Hub: commits, model files, and its failures in plain words."""

import difflib
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import digest, write_atomic
from tokenkiln.core.terminal import warn

T = TypeVar("T")

_TEMPLATES = "additional_chat_templates/*.jinja"
CONFIG_FILES = ("*.json", "*.py")
TOKENIZER_FILES = (*CONFIG_FILES, "*.txt", "*.model", "*.jinja", "*.tiktoken", _TEMPLATES)
MODEL_FILES = (*TOKENIZER_FILES, "*.safetensors")
SECOND_COPY = "consolidated*.safetensors"  # Mistral's own format of the same weights, which transformers never reads
_TIMEOUT_S = 30
_WAITS_S = (1, 2, 4, 8, 16)
_LONGEST_WAIT_S = 300  # the Hub counts requests in windows of five minutes


def refuse_hub_kernels() -> None:
    """Keep transformers from fetching unpinned code from the Hub. Call this early: 5.17 looks when it is imported."""
    os.environ["USE_HUB_KERNELS"] = "NO"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _response(error: BaseException) -> Any:
    responses = (getattr(cause, "response", None) for cause in _causes(error))
    return next((response for response in responses if getattr(response, "status_code", None)), None)


def with_retries(call: Callable[[], T]) -> T:
    """Return `call()`, waiting and retrying on HTTP 429. The Hub's client does that only for downloads."""
    for usual in _WAITS_S:
        try:
            return call()
        except Exception as error:  # each client wraps the answer in exceptions of its own
            response = _response(error)
            if response is None or response.status_code != 429:
                raise
            # The Hub says when its limit ends as `RateLimit: "api";r=0;t=55`.
            asked = re.search(r"^(\d+)$", response.headers.get("Retry-After", ""))
            asked = asked or re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
            wait = min(int(asked[1]), _LONGEST_WAIT_S) if asked else usual
            warn(f"the Hub answered HTTP 429 (too many requests), so trying again in {wait} s.")
            time.sleep(wait)
    return call()


def note_file(*about: object) -> Path:
    """Return the file that keeps one of the Hub's answers for offline runs. It lies beside the Hub's cache."""
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE) / "tokenkiln" / digest(about)


def keep_note(file: Path, content: bytes) -> None:
    """Write a file from `note_file`, unless the cache is read-only."""
    with suppress(OSError):  # a cluster's shared cache is often read-only
        write_atomic(file, content)


def _spelling(repo: str, known: Iterable[str]) -> str:
    from huggingface_hub import constants

    cached = (path.name.split("--", 1)[1].replace("--", "/") for path in Path(constants.HF_HUB_CACHE).glob("*s--*"))
    close = difflib.get_close_matches(repo, {*known, *cached} - {repo}, n=1, cutoff=0.8)
    return f'Did you mean "{close[0]}"?' if close else "Check its spelling and revision."


@contextmanager
def hub_errors(key: str, repo: str, known: Iterable[str] = ()) -> Iterator[None]:
    """Explain a failed request. The client's own text is left out, since it may quote a signed URL."""
    try:
        yield
    except KilnError:
        raise
    except Exception as error:
        causes = list(_causes(error))
        kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
        status = getattr(_response(error), "status_code", None)
        access = "If it is private or gated, ask for access, then set HF_TOKEN or run `hf auth login`."
        if status in (401, 403, 404) or "DatasetNotFoundError" in kinds:
            answer = "was not found on the Hub" if status == 404 else "is unknown to the Hub, or access was refused"
            message = f"{answer}{f' (HTTP {status})' if status else ''}. {_spelling(repo, known)} {access}"
        elif status == 429:
            message = "was refused for too many requests (HTTP 429). Wait a little and run again."
        elif status and status >= 400:
            message = f"could not be fetched: the Hub answered HTTP {status}. Run again later."
        elif "HFValidationError" in kinds:
            message = 'is not a Hub name such as "owner/name". For a local folder, use path.'
        elif kinds & {"TimeoutException", "TimeoutError"}:
            message = "could not be fetched: the Hub timed out. Check the connection and run again."
        elif "OfflineModeIsEnabled" in kinds:
            message = "is not whole in the Hub's cache, and HF_HUB_OFFLINE is set. Run once with a connection."
        elif kinds & {"TransportError", "ConnectionError", "LocalEntryNotFoundError"}:
            message = "could not be fetched: the connection to the Hub failed. Check it and run again."
        else:
            raise
        raise KilnError(f'{key}: "{repo}" {message}') from None


def resolve_commit(key: str, repo: str, revision: str, kind: str, known: Iterable[str]) -> str:
    """Return the commit that a Hub revision points to. `known` has names to suggest for a misspelt one."""
    from huggingface_hub import HfApi, constants, snapshot_download

    with hub_errors(key, repo, known):
        note = note_file("commit", kind, repo, revision)
        if constants.HF_HUB_OFFLINE:
            if note.exists() and note.stat().st_size:
                return note.read_text(encoding="ascii")
            return Path(snapshot_download(repo, repo_type=kind, revision=revision, allow_patterns=[])).name
        timeout = min(_TIMEOUT_S, constants.HF_HUB_ETAG_TIMEOUT)
        commit = str(
            with_retries(lambda: HfApi().repo_info(repo, revision=revision, repo_type=kind, timeout=timeout)).sha
        )
        keep_note(note, commit.encode())
        return commit


def snapshot(key: str, repo: str, commit: str | None, patterns: Sequence[str]) -> Path:
    """Download a model's files that match `patterns`, and return their folder."""
    from huggingface_hub import snapshot_download, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    top_level = [pattern for pattern in patterns if pattern != _TEMPLATES]
    fetch = partial(snapshot_download, repo, revision=commit)
    with hub_errors(key, repo):
        if _TEMPLATES in patterns:  # on their own, since any other pattern would match inside folders too
            with_retries(partial(fetch, allow_patterns=[_TEMPLATES, "config.json", "tokenizer_config.json"]))
        return Path(with_retries(partial(fetch, allow_patterns=top_level, ignore_patterns=["*/*", SECOND_COPY])))


def licence_of(repo: str, commit: str | None, kind: str) -> str | None:
    """Return the licence in the card of a model or a data set, or None if it names none or cannot be fetched."""
    from huggingface_hub import hf_hub_download, metadata_load

    with suppress(KilnError, ValueError, OSError), hub_errors("", repo):
        card = metadata_load(hf_hub_download(repo, "README.md", repo_type=kind, revision=commit)) or {}
        named = card.get("license_name") or card.get("license")
        return ", ".join(map(str, named)) if isinstance(named, list) else named
    return None
