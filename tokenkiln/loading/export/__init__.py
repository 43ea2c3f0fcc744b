"""Other tools' layouts. To add one, write its module and list it here."""

from tokenkiln.loading.export import axolotl, distillkit, teacher_logits, trl
from tokenkiln.loading.export.base import Exporter

EXPORTERS: dict[str, Exporter] = {
    "trl": trl.export,
    "axolotl": axolotl.export,
    "distillkit": distillkit.export,
    "teacher_logits": teacher_logits.export,
}
