"""Has a model answer a source's prompts, writing only the samples that exist nowhere yet."""

from tokenkiln.artifacts.folder import writing
from tokenkiln.artifacts.generated import GeneratedManifest
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import GeneratePlan


def generate(plan: GeneratePlan, site: Site) -> None:
    if not plan.writer:
        with writing(site, "generated", plan.source) as draft:
            draft.manifest = GeneratedManifest()
        return
    from tokenkiln.stages.generate.answering import answer_source  # most sources need none of its imports

    answer_source(plan.source, plan.writer, site)
