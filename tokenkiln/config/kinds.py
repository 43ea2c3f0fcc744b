"""The kinds of value that a setting can have, and the other ways in which people may type them.

pydantic finds these rules through `__get_pydantic_core_schema__`. They import it only then, because stages and the GPU
check use the settings' classes without checking any.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, TypeVar, cast, get_args

from tokenkiln.util.errors import nearest, spelling

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler
    from pydantic_core import CoreSchema

T = TypeVar("T")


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
        known = [field.name for field in dataclasses.fields(source)]

        def tidy(values: object) -> object:
            if not isinstance(values, dict):
                return values
            for name in values:
                if name not in known:
                    raise Mistake(f"unknown key. {nearest(name, known)}", below=str(name))
            return {name: _with_text_keys(value) for name, value in values.items()}

        schema = dict(handler.resolve_ref_schema(handler(source)))
        schema["strict"] = False  # so that it takes a dict
        # pydantic finds a class by its `ref` when it meets it again, so that must lead to the whole, with `tidy`.
        ref = str(schema.pop("ref"))
        return _before(tidy, cast("CoreSchema", schema), ref)


def _with_text_keys(value: object) -> object:
    """To YAML, the key of `{2024: year}` is a number."""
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


class _OneOrMany:
    def __get_pydantic_core_schema__(self, source: type, handler: "GetCoreSchemaHandler") -> "CoreSchema":
        def tidy(value: object) -> object:
            if value is None:
                return []
            return value if isinstance(value, list) else [value]

        return _before(tidy, handler(source))


Choice = Annotated[T, _AnyCase()]  # of a Literal's words, in any letter case
Many = Annotated[list[T], _OneOrMany()]  # `stop: END` means `stop: [END]`
Count = Annotated[int, Range(1)]
Natural = Annotated[int, Range(0)]
Share = Annotated[float, Range(0, 1)]
