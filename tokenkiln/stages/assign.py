"""Notes which teacher rows a student learns from, so that it is trained again only when those change.

dvc.yaml cannot name one student's teacher. So this quick stage depends on all teachers, and `train` on its output.
"""

from tokenkiln.artifacts.folder import writing
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.teacher import TeacherLogits
from tokenkiln.config.plans import AssignPlan
from tokenkiln.util.files import digest, to_json
from tokenkiln.util.terminal import say


def assign(plan: AssignPlan, site: Site) -> None:
    shards = {}
    if plan.teacher:
        for source in plan.sources:
            manifest = TeacherLogits(site.input("logits", plan.teacher, source)).manifest
            shards[source] = digest([manifest.files[shard.file].sha256 for shard in manifest.shards])
    with writing(site, "assigned", plan.student) as draft:
        (draft.path / "teacher_rows.json").write_bytes(to_json(shards))
    say(f"assign {plan.student}: {plan.teacher or 'no teacher'} → {site.shown('assigned', plan.student)}")
