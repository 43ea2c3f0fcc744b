"""What to tell a user whose file does not fit its settings. Each sentence continues one that names the file."""

from tokenkiln.config.plans import RowsPlan
from tokenkiln.rows.formats import FORMATS
from tokenkiln.rows.listing import file_type
from tokenkiln.rows.values import find_column, missing_columns
from tokenkiln.util.text import quoted


def listed(columns: list[str]) -> str:
    return quoted(", ".join(column[:40] for column in columns), f"{len(columns)} other names") or "nothing"


def on_columns(name: str, columns: list[str], plan: RowsPlan) -> str:
    key, column = plan.origin.key, missing_columns(columns, plan.columns)[0]
    problem = f'has no "{column}" (it has: {listed(columns)}).'
    if file_type(name, plan.reading) == "txt":
        return f"{problem}\nIt is read as plain text. {_if_a_table(key)}{_other_formats(columns, key)}"
    field = next((field for field, renamed in plan.renamed.items() if renamed == column), column)
    return f"{problem}\nSet {key}.fields.{field} to the right column.{_other_formats(columns, key)}"


def _other_formats(columns: list[str], key: str) -> str:
    if not key.startswith("sources."):
        return ""
    fitting = [name for name, kind in FORMATS.items() if not missing_columns(columns, kind.required_columns({}))]
    if find_column(columns, "messages") or find_column(columns, "conversations"):
        fitting = [name for name in fitting if find_column(columns, FORMATS[name].fields[0])]
    return f" These columns fit format: {' or '.join(fitting)}." if fitting else ""


def on_encoding(name: str, plan: RowsPlan, after_others: bool) -> str:
    key, encoding = plan.origin.key, plan.reading.encoding
    if after_others:
        return f"is not {encoding} text, though the files before it are. Convert this one file to {encoding}."
    advice = (
        f'Set {key}.encoding, such as cp1252, utf-16 (Excel\'s "Unicode text") or utf-16-le (the same with no BOM).'
    )
    if len(plan.origin.files) > 1:
        advice = f"Convert this file to {encoding}. Or, if all the files are alike: {advice}"
    if file_type(name, plan.reading) == "txt" and missing_columns(["text"], plan.columns):
        advice += f" {_if_a_table(key)}"
    return f"is not {encoding} text. {advice}"


def _if_a_table(key: str) -> str:
    return f"If it is a table, set {key}.file_type to tsv or csv."
