"""Check settings with pydantic, and word each mistake by its key in params.yaml."""

from functools import cache
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from tokenkiln.core.errors import KilnError, Mistakes
from tokenkiln.core.settings import GROUPS, Mistake, Settings, key_of

SomeSettings = TypeVar("SomeSettings", bound=Settings)

_MAPPING = "a mapping such as {key: value}, or {}"
_WANTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text (put it in quotes)",
    "dict_type": _MAPPING,
    "dataclass_type": _MAPPING,
}


@cache
def _adapter(kind: type) -> TypeAdapter:
    # Strict, so that `shuffle: no` and `seq_len: true` are refused. pydantic takes a config only for a container.
    return TypeAdapter(list[kind], config=ConfigDict(strict=True))  # type: ignore[valid-type]


def validate(kind: type[SomeSettings], values: object, key: str = "") -> SomeSettings:
    """Build the settings `kind` from plain values, or raise an error. `key` is their place in params.yaml."""
    settings_class: type = kind
    try:
        return _adapter(settings_class).validate_python([values])[0]
    except ValidationError as error:
        raise KilnError(_message(error.errors()[0], key)) from None


def validate_all(kind: type[SomeSettings], values: dict[str, Any], mistakes: Mistakes) -> SomeSettings:
    """Build the settings `kind` from `values`. Record the mistake of each invalid key, and remove that key."""
    settings_class: type = kind
    while True:
        try:
            return _adapter(settings_class).validate_python([values])[0]
        except ValidationError as error:
            for found in error.errors():
                path = _path(found)
                entry = ".".join(map(str, path[: 2 if path[0] in GROUPS else 1]))
                # A required key may be missing only because it was wrong, or misspelt.
                if found["type"] != "missing" or entry not in mistakes.entries:
                    mistakes.add(entry, _message(found, ""))
                _remove(values, path[:-1] if found["type"] == "missing" else path)


def _path(error: ErrorDetails) -> list[str | int]:
    mistake = error.get("ctx", {}).get("error")
    place = [key_of(part) if isinstance(part, str) else part for part in error["loc"][1:]]
    return [*place, *([mistake.below] if isinstance(mistake, Mistake) and mistake.below else [])]


def _remove(values: dict[str, Any], path: list[str | int]) -> None:
    """Delete the key at `path` from nested mappings. A path into a list deletes the whole list."""
    for name in [name for name in values if str(name) == str(path[0])]:
        if len(path) > 1 and isinstance(values[name], dict) and str(path[1]) in map(str, values[name]):
            _remove(values[name], path[1:])
        else:
            del values[name]


def _message(error: ErrorDetails, key: str) -> str:
    for part in error["loc"][1:]:
        key += f"[{part}]" if isinstance(part, int) else f".{key_of(part)}"
    mistake, value = error.get("ctx", {}).get("error"), error["input"]
    if isinstance(mistake, Mistake):
        problem = str(mistake)
        if mistake.below:
            if not key:
                problem += " Keys of your own go under user."
            key += f".{mistake.below}"
    elif error["type"] == "missing":
        problem = "this key is required."
    elif error["type"] in _WANTED:
        problem = f"must be {_WANTED[error['type']]}, but is {'empty' if value is None else repr(value)}."
        if "${" in str(value):
            problem += " ${...} is expanded only in conf/."
    else:
        problem = f"{error['msg']}."
    return f"{key.removeprefix('.')}: {problem}"
