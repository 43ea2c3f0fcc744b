"""scores/M: one model's main metric on each task, and what its results under prompts/, predictions/ and eval/ are."""

from tokenkiln.artifacts.manifest import Manifest

StepFiles = dict[str, str]  # a file's name → its MD5, under which DVC stores it


class ScoresManifest(Manifest, kw_only=True):
    steps: dict[str, StepFiles]  # by a hash of the step's plan, code and inputs
