"""The Hugging Face Hub: commits, model files, and its failures in plain words."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tokenkiln.errors import KilnError

TOKENIZER_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py")
MODEL_FILES = (*TOKENIZER_FILES, "*.safetensors")
_TIMEOUT_S = 30


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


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
        statuses = (getattr(getattr(cause, "response", None), "status_code", None) for cause in causes)
        status = next(filter(None, statuses), None)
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
        elif kinds & {"TransportError", "ConnectionError", "LocalEntryNotFoundError"}:
            message = "could not be fetched: the connection to the Hub failed. Check it and run again."
        else:
            raise
        raise KilnError(f'{key}: "{repo}" {message}') from None


def resolve_commit(key: str, repo: str, revision: str, kind: str, known: Iterable[str]) -> str:
    from huggingface_hub import HfApi, constants, snapshot_download

    with hub_errors(key, repo, known):
        if constants.HF_HUB_OFFLINE:
            return Path(snapshot_download(repo, repo_type=kind, revision=revision, allow_patterns=[])).name
        timeout = min(_TIMEOUT_S, constants.HF_HUB_ETAG_TIMEOUT)
        return str(HfApi().repo_info(repo, revision=revision, repo_type=kind, timeout=timeout).sha)


def snapshot(key: str, repo: str, commit: str | None, patterns: Iterable[str]) -> Path:
    """A folder with the model's top-level files that match. Pickled weights are never fetched."""
    from huggingface_hub import snapshot_download, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars("huggingface_hub.snapshot_download")
    with hub_errors(key, repo):
        return Path(snapshot_download(repo, revision=commit, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
