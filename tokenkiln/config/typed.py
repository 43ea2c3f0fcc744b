"""Turns plain YAML or JSON values into dataclasses, naming the key of whatever does not fit."""

import dataclasses
import math
import re
import types
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from tokenkiln.util.errors import KilnError, choose, nearest

T = TypeVar("T")
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text (put it in quotes)"}


@dataclass(frozen=True)
class Range:
    low: float
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False

    def check(self, value: float, key: str) -> None:
        at_open_end = (self.open_low and value == self.low) or (self.open_high and value == self.high)
        if at_open_end or not self.low <= value <= self.high or value == math.inf:
            low = f"{'above' if self.open_low else 'at least'} {self.low}"
            high = f" and {'below' if self.open_high else 'at most'} {self.high}" if self.high < math.inf else ""
            raise KilnError(f"{key}: must be {low}{high}, but is {value}.")


def build(kind: type[T], value: object, key: str) -> T:
    return _convert(kind, value, key)


def project(kind: type[Any], source: object) -> Any:
    """The part of `source` that the dataclass `kind` describes."""
    return kind(**{field.name: getattr(source, field.name) for field in dataclasses.fields(kind)})


def literal(value: Any) -> Any:
    """Escape ${...} for OmegaConf, so that the user's text stays text and cannot pull a secret from the environment."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + r"\${", value) if isinstance(value, str) else value


def _mismatch(key: str, wanted: str, value: object) -> KilnError:
    hint = " ${...} is expanded only in conf/." if "${" in str(value) else ""
    return KilnError(f"{key}: must be {wanted}, but is {'empty' if value is None else repr(value)}.{hint}")


def _convert(kind: Any, value: Any, key: str) -> Any:
    origin, args = get_origin(kind), get_args(kind)
    if kind is Any:
        return value
    if origin is Annotated:
        value = _convert(args[0], value, key)
        args[1].check(value, key)
        return value
    if origin in (Union, types.UnionType):  # only `X | None` occurs
        return None if value is None else _convert(args[0], value, key)
    if origin is Literal:
        return choose(key, value, args)
    if origin is list:
        items = value if isinstance(value, list) else [] if value is None else [value]
        return [_convert(args[0], item, f"{key}[{i}]") for i, item in enumerate(items)]
    if origin is dict or dataclasses.is_dataclass(kind):
        if not isinstance(value, dict):
            raise _mismatch(key, "a mapping such as {key: value}, or {}", value)
        if origin is dict:
            return {str(name): _convert(args[1], item, f"{key}.{name}") for name, item in value.items()}
        return _fill(kind, value, f"{key}." if key else "")
    if kind is float and type(value) is int:
        return float(value)
    if kind is int and type(value) is float and value.is_integer():  # 1e6
        return int(value)
    if type(value) is not kind:
        raise _mismatch(key, _WORDS[kind], value)
    return value


def _fill(kind: Any, values: dict[str, Any], prefix: str) -> Any:
    hints = get_type_hints(kind, include_extras=True)
    for name in values:
        if name not in hints:
            raise KilnError(f"{prefix}{name}: unknown key. {nearest(name, hints)}")
    for field in dataclasses.fields(kind):
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            raise KilnError(f"{prefix}{field.name}: this key is required.")
    return kind(**{name: _convert(hints[name], item, prefix + name) for name, item in values.items()})
