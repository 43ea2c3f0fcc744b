"""Check what a student's entry says about other entries: its sources, its teachers and the student it starts from."""

from collections.abc import Mapping

from tokenkiln.core.errors import KilnError
from tokenkiln.core.settings import require_name
from tokenkiln.distill.config import TeacherConfig
from tokenkiln.preparation.config import SourceConfig
from tokenkiln.training.config import StudentConfig


def require_known_names(
    key: str, student: StudentConfig, sources: list[str], teachers: list[str], students: list[str]
) -> None:
    """Raise an error if a student names an entry that params.yaml does not have."""
    for source in student.weights:
        require_name(f"{key}.sources", source, sources)
    if isinstance(student.teacher, str):
        require_name(f"{key}.teacher", student.teacher, teachers)
    for source, teacher in student.teacher.items() if isinstance(student.teacher, dict) else ():
        require_name(f"{key}.teacher", source, sources)
        require_name(f"{key}.teacher.{source}", teacher, teachers)
    if student.from_:
        require_name(f"{key}.from", student.from_, students)


def validate_recipe(
    name: str,
    students: Mapping[str, StudentConfig],
    sources: Mapping[str, SourceConfig],
    teachers: Mapping[str, TeacherConfig],
) -> None:
    """Raise an error for a cycle of students, or for a source or a teacher that a student could not learn from."""
    key, student, chain = f"students.{name}", students[name], [name]
    while chain[-1] in students and (earlier := students[chain[-1]].from_):
        if earlier in chain:
            raise KilnError(
                f"{key}.from: {' from '.join([*chain, earlier])} is a cycle. One of them needs a repo or a path."
            )
        chain.append(earlier)
    for source in student.weights:
        if source in sources and sources[source].use == "val":
            raise KilnError(
                f"{key}.sources: {source} is the validation set, which no student is trained on. Remove it."
            )
    if student.loss == "dpo":
        _require_pairs(key, student, sources)
    if not isinstance(student.teacher, dict):
        return
    used = {
        source: teachers[teacher]
        for source, teacher in student.teacher.items()
        if source in sources and teacher in teachers
    }
    for source, teacher in used.items():
        if student.sources is not None and source not in student.weights and sources[source].use != "val":
            raise KilnError(f"{key}.teacher.{source}: that source is not among the student's sources.")
        if teacher.sources is not None and source not in teacher.sources and not student.on_policy:
            raise KilnError(
                f"{key}.teacher.{source}: teachers.{student.teacher[source]}.sources leaves that source out."
            )
    if len({teacher.temperature for teacher in used.values()}) > 1:
        raise KilnError(
            f"{key}.teacher: these teachers have different temperatures, and a batch has only one. Give them the same."
        )


def _require_pairs(key: str, student: StudentConfig, sources: Mapping[str, SourceConfig]) -> None:
    how = "Give it format: preference, or a check with keep: pair"
    for name, weight in student.weights.items():
        if name in sources and weight != 0 and not sources[name].has_pairs:
            raise KilnError(f"{key}.sources: loss dpo learns from pairs, and {name} has none. {how}.")
    is_usable = (each.has_pairs and each.use == "train" and each.weight != 0 for each in sources.values())
    if student.sources is None and not any(is_usable):
        raise KilnError(f"{key}.loss: dpo learns from pairs. Name a source in {key}.sources. {how}.")
