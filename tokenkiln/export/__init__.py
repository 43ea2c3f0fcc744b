"""Other tools' layouts. To add one, write its module and list it here."""

from tokenkiln.export import axolotl, distillkit, teacher_logits, trl
from tokenkiln.export.base import Exporter

EXPORTERS: dict[str, Exporter] = {
    "trl": trl.export,
    "axolotl": axolotl.export,
    "distillkit": distillkit.export,
    "teacher_logits": teacher_logits.export,
}
