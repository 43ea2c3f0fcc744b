"""Other tools' layouts. To add one, write its module with a function `export`, and list its name here."""

from importlib import import_module

from tokenkiln.training.exports.base import Exporter

_NAMES = (
    "trl",
    "parquet",
    "megatron",
    "olmo",
    "axolotl",
    "distillkit",
    "teacher_logits",
)
EXPORTERS: dict[str, Exporter] = {name: import_module(f"{__name__}.{name}").export for name in _NAMES}
