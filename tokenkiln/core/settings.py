"""The types that settings are declared with, and helpers that check and split them.

A feature declares its keys as a frozen dataclass that derives from `Settings`. Types such as `Count`, `Choice` and
`Many` add limits and accept the other ways in which people type a value. pydantic finds those rules through
`__get_pydantic_core_schema__`, and is imported only then, because stages use the dataclasses without checking them.
"""

import dataclasses
import keyword
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, cast, get_args

from tokenkiln.core.errors import KilnError, nearest, spelling

T = TypeVar("T")

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler
    from pydantic_core import CoreSchema
Options = dict[str, Any]  # handed on as they are, to a template, a generator or transformers

GROUPS = ("sources", "teachers", "tasks", "models", "students")


class Mistake(ValueError):
    """What is wrong with a value, in words that follow its key. `below` names a key inside that value."""

    def __init__(self, problem: str, below: str = "") -> None:
        super().__init__(problem)
        self.below = below


def _before(tidy: Callable[[object], object], schema: "CoreSchema", ref: str | None = None) -> "CoreSchema":
    from pydantic_core import core_schema

    return core_schema.no_info_before_validator_function(tidy, schema, ref=ref)


class Settings:
    """The base of each dataclass of settings. An unknown key is refused with the nearest known one."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type, handler: "GetCoreSchemaHandler") -> "CoreSchema":
        known = {key_of(field.name): field.name for field in dataclasses.fields(source)}

        def tidy(values: object) -> object:
            if not isinstance(values, dict):
                return values
            for name in values:
                if name not in known:
                    raise Mistake(f"unknown key. {nearest(name, known)}", below=str(name))
            return {known[name]: _with_text_keys(value) for name, value in values.items()}

        schema = dict(handler.resolve_ref_schema(handler(source)))
        schema["strict"] = False  # so that it takes a dict
        # pydantic finds a class by its `ref` when it meets it again, so that must lead to the whole, with `tidy`.
        ref = str(schema.pop("ref"))
        return _before(tidy, cast("CoreSchema", schema), ref)


def _with_text_keys(value: object) -> object:
    """Turn a mapping's keys into text, since YAML reads the key of `{2024: year}` as a number."""
    return {str(key): item for key, item in value.items()} if isinstance(value, dict) else value


@dataclass(frozen=True)
class Range:
    """A finite number within these bounds. A whole number may be typed as 1e6."""

    low: float
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False

    def __get_pydantic_core_schema__(self, source: type, handler: "GetCoreSchemaHandler") -> "CoreSchema":
        from pydantic_core import core_schema

        def tidy(value: object) -> object:
            return int(value) if source is int and isinstance(value, float) and value.is_integer() else value

        return core_schema.no_info_after_validator_function(self._check, _before(tidy, handler(source)))

    def _check(self, value: float) -> float:
        at_open_end = (self.open_low and value == self.low) or (self.open_high and value == self.high)
        if at_open_end or not self.low <= value <= self.high or value == math.inf:
            low = f"{'above' if self.open_low else 'at least'} {self.low}"
            high = f" and {'below' if self.open_high else 'at most'} {self.high}" if self.high < math.inf else ""
            raise Mistake(f"must be {low}{high}, but is {value}.")
        return value


class _AnyCase:
    def __get_pydantic_core_schema__(self, source: type, handler: "GetCoreSchemaHandler") -> "CoreSchema":
        def tidy(value: object) -> str:
            if found := spelling(value, get_args(source)):
                return found
            raise Mistake(f'"{value}" is not known. {nearest(value, get_args(source))}')

        return _before(tidy, handler(source))


class _OnOffOrAuto:
    def __get_pydantic_core_schema__(self, source: type, handler: "GetCoreSchemaHandler") -> "CoreSchema":
        def tidy(value: object) -> object:
            if isinstance(value, bool) or spelling(value, ["auto"]):
                return value if isinstance(value, bool) else "auto"
            raise Mistake(f"must be true, false or auto, but is {'empty' if value is None else repr(value)}.")

        return _before(tidy, handler(source))


class _OneOrMany:
    def __get_pydantic_core_schema__(self, source: type, handler: "GetCoreSchemaHandler") -> "CoreSchema":
        def tidy(value: object) -> object:
            if value is None:
                return []
            return value if isinstance(value, list) else [value]

        return _before(tidy, handler(source))


@dataclass(frozen=True)
class _ValueOrMapping:
    """A plain value, or a mapping from names. pydantic's own union would report a mistake once for each form."""

    plain: Any
    mapped: Any

    def __get_pydantic_core_schema__(self, source: type, handler: "GetCoreSchemaHandler") -> "CoreSchema":
        from pydantic import ConfigDict, TypeAdapter
        from pydantic_core import core_schema

        def check(value: object) -> object:
            kind = dict[str, self.mapped] if isinstance(value, dict) else self.plain  # type: ignore[name-defined]
            return TypeAdapter(kind, config=ConfigDict(strict=True)).validate_python(value)

        return core_schema.no_info_plain_validator_function(check)


Choice = Annotated[T, _AnyCase()]  # one of a Literal's words, in any letter case


Switch = Annotated[bool | Literal["auto"], _OnOffOrAuto()]


Many = Annotated[list[T], _OneOrMany()]  # `stop: END` means `stop: [END]`


Count = Annotated[int, Range(1)]


Natural = Annotated[int, Range(0)]


Share = Annotated[float, Range(0, 1)]


Weight = Annotated[float, Range(0, 1000)]


Weighted = Annotated[list[str] | dict[str, float], _ValueOrMapping(Many[str], Weight)]  # [a, b] or {a: 2, b: 1}


OneOrByName = Annotated[str | dict[str, str], _ValueOrMapping(str, str)]


def key_of(field: str) -> str:
    """Return the key in params.yaml of a dataclass's field. The field for `from` has to be called `from_`."""
    return field[:-1] if field.endswith("_") and keyword.iskeyword(field[:-1]) else field


@dataclass(frozen=True, kw_only=True)
class Origin(Settings):
    """Where an input comes from: a Hub repository or a local path."""

    repo: str | None = None
    revision: str | None = None
    path: str | None = None


Part = TypeVar("Part", bound=Settings)


def select_keys(kind: type[Part], entry: Settings) -> Part:
    """Cut an entry down to the keys of `kind`. For example, `select_keys(TopKConfig, teacher)` has no `repo`."""
    names = [part.name for part in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: getattr(entry, name) for name in names})


def non_default_keys(entry: Settings, kind: type[Settings]) -> list[str]:
    """List the keys of `kind` that the entry sets to something other than their defaults."""
    usual = type(entry)()
    names = [part.name for part in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return [name for name in names if getattr(entry, name) != getattr(usual, name)]


def require_name(key: str, name: str, group: Collection[str]) -> None:
    """Raise an error about `key` unless `name` is in the group."""
    if name not in group:
        raise KilnError(f'{key}: there is no "{name}". {nearest(name, group)}')


def require_one_origin(key: str, entry: Origin, *kinds: str, required: bool = True) -> None:
    """Raise an error unless the entry sets exactly one of the keys in `kinds`, or none if none is `required`."""
    given = [kind for kind in kinds if getattr(entry, kind)]
    if len(given) > 1 or (required and not given):
        raise KilnError(f"{key}: set exactly one of {', '.join(kinds)} (it has {' and '.join(given) or 'none'}).")
    if entry.revision and not entry.repo:
        raise KilnError(f"{key}.revision: applies only with repo.")


def escape_interpolations(value: object) -> object:
    """Escape every ${ in a value, so that OmegaConf cannot put a secret from the environment into a user's text."""
    if isinstance(value, dict):
        return {key: escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape_interpolations(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda found: found[1] + found[1] + r"\${", value)
    return value
