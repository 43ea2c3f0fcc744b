"""Has a model answer a source's prompts, writing only the samples that exist nowhere yet."""

from contextlib import suppress

from tokenkiln.artifacts.folder import writing
from tokenkiln.artifacts.generated import GeneratedManifest
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import GeneratePlan, ReportPlan
from tokenkiln.engines import resident
from tokenkiln.stages.table import STAGES
from tokenkiln.util.errors import KilnError


def generate(plan: GeneratePlan, site: Site) -> None:
    if not plan.writer:
        with writing(site, "generated", plan.source) as draft:
            draft.manifest = GeneratedManifest()
        return
    from tokenkiln.stages.generate.answering import answer_source  # most sources need none of its imports

    answer_source(plan.source, plan.writer, site)
    if site.dvc_run and site.dvc_run.is_whole and resident.holds_model():
        _serve_later_sources(plan, site)


def _serve_later_sources(current: GeneratePlan, site: Site) -> None:
    """Write a later source's samples now, if another writer would take this one's place before that source's turn."""
    from tokenkiln.stages.generate.answering import write_ahead

    own, is_displaced = _model_to_load(current, site), False
    report = STAGES["report"].read_plan(site, "")  # the one plan that lists the sources in DVC's order
    assert isinstance(report, ReportPlan)
    for source in report.generated[report.generated.index(current.source) + 1 :]:
        later = STAGES["generate"].read_plan(site, source)
        assert isinstance(later, GeneratePlan) and later.writer
        if (model := _model_to_load(later, site)) and model != own:
            is_displaced = True
        elif model and is_displaced:
            with suppress(KilnError):  # its own stage will meet the same fault, and report it
                write_ahead(source, later.writer, site)


def _model_to_load(plan: GeneratePlan, site: Site) -> list[object] | None:
    """Return the writer's identity, or None if it runs on somebody else's server."""
    assert plan.writer
    serving = plan.writer.model.serving
    return None if serving and (serving.engine == "openai" or site.runtime.servers) else plan.writer.model.identity
