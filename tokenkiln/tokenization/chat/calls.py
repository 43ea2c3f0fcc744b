"""Finds the tool calls in a model's output, in the notations that published models write.

    {"name": "rain", "arguments": {"town": "Cork"}}                    Qwen, Llama, Hermes, Mistral
    <function=rain><parameter=town>Cork</parameter></function>         Qwen3.5 and Qwen3-Coder
    rain<arg_key>town</arg_key><arg_value>Cork</arg_value>             GLM
    rain[ARGS]{"town": "Cork"}, and other marks between the two        Mistral, DeepSeek, gpt-oss
    [rain(town="Cork")]                                                Llama 4, LFM

The text is only parsed, and never run.
"""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from tokenkiln.rows.formats import spellings
from tokenkiln.rows.formats.samples import Tools
from tokenkiln.rows.values import EXACT, Row

_Found = tuple[int, str, Row]  # where a call starts, its function's name and its arguments
_MOST_TRIED = 200  # places in one text
_TAGGED = re.compile(r"<function=([^<>\s]+)>(?!\s*\{)|([\w.-]{1,200})\s*(?=<arg_key>)")
_PARAMETER = re.compile(
    r"\s*(?:<parameter=([^<>]+)>\n?(.*?)\n?</parameter>|<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>)",
    re.DOTALL,
)
_MARKS = r"(?:<[^<>\s]{1,40}>|\[[A-Z_]{1,20}\]|```(?:json)?|[\s>:]|json|commentary)"
_OPENING = re.compile(rf"(?:{_MARKS}|[\[,]|assistant|function(?==|<)|<function=|to=functions\.)*\Z")


def _json_at(text: str, start: int) -> tuple[object, int]:
    try:
        return EXACT.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start


def _as_json(text: str, schemas: dict[str, Row]) -> Iterator[_Found]:
    end = 0
    for brace in islice(re.finditer(r'\{\s*"', text), _MOST_TRIED):
        if brace.start() < end:
            continue
        value, end = _json_at(text, brace.start())
        if isinstance(value, dict) and isinstance(value.get("function"), dict):
            value = value["function"]
        if not (isinstance(value, dict) and isinstance(name := value.get("name"), str)):
            continue
        arguments = next((value[key] for key in spellings.ARGUMENTS if key in value), None)
        if isinstance(arguments, str):
            arguments = _json_at(arguments.strip(), 0)[0]
        if isinstance(arguments, dict) or (value.keys() == {"name"} and name in schemas):
            yield brace.start(), name, arguments if isinstance(arguments, dict) else {}


def _as_tags(text: str, schemas: dict[str, Row]) -> Iterator[_Found]:
    end = 0
    for opening in islice(_TAGGED.finditer(text), _MOST_TRIED):
        if opening.start() < end:
            continue
        name, arguments, end = opening[1] or opening[2], {}, opening.end()
        while found := _PARAMETER.match(text, end):
            key, written, end = found[1] or found[3], found[2] or found[4] or "", found.end()
            value, parsed_to = _json_at({"True": "true", "False": "false"}.get(written, written), 0)
            declared = schemas.get(name, {}).get(key)
            is_text = isinstance(declared, dict) and declared.get("type") == "string"
            arguments[key] = written if is_text or parsed_to < len(written) or not written else value
        yield opening.start(), name, arguments


def _as_name_then_json(text: str, schemas: dict[str, Row]) -> Iterator[_Found]:
    names = "|".join(map(re.escape, sorted(schemas, key=len, reverse=True)))
    for found in (
        islice(re.finditer(rf"(?<![\w\"])({names}){_MARKS}{{0,12}}(?=\{{)", text), _MOST_TRIED) if names else ()
    ):
        if isinstance(arguments := _json_at(text, found.end())[0], dict):
            yield found.start(), found[1], arguments


def _as_python(text: str, schemas: dict[str, Row]) -> Iterator[_Found]:
    if not (found := re.search(r"\[\s*[\w.]+\(", text)):
        return
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        listed = ast.parse(text[found.start() : text.rindex("]") + 1], mode="eval").body
        for call in listed.elts if isinstance(listed, ast.List) else ():
            if isinstance(call, ast.Call) and not call.args and (name := ast.unparse(call.func)) in schemas:
                yield found.start(), name, {str(word.arg): ast.literal_eval(word.value) for word in call.keywords}


def find_calls(text: str, tools: Tools) -> tuple[str, list[Row]]:
    """The text before the calls, and each call's `name` and `arguments`."""
    schemas = {}
    for tool in tools or ():
        function = tool.get("function") or tool
        schemas[str(function.get("name"))] = (function.get("parameters") or {}).get("properties") or {}
    # A call's own arguments may look like a call in another notation, so the one that starts first counts.
    readings = [list(notation(text, schemas)) for notation in (_as_json, _as_tags, _as_name_then_json, _as_python)]
    if not (found := min(filter(None, readings), key=lambda calls: calls[0][0], default=None)):
        return text, []
    before = text[: found[0][0]]
    marks = _OPENING.search(before, max(0, len(before) - 200))
    return before[: marks.start() if marks else None], [{"name": name, "arguments": given} for _, name, given in found]
