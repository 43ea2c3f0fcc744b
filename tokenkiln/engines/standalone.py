"""Plans for a model that no workspace has pinned."""

import json
from pathlib import Path

from tokenkiln.artifacts.site import Site
from tokenkiln.config import schema
from tokenkiln.config.plans import ModelPlan, Pinned, TokenizerPlan
from tokenkiln.util import hub
from tokenkiln.util.errors import KilnError
from tokenkiln.util.files import file_sha256


def plan_alone(key: str, weights: schema.Weights, site: Site) -> tuple[ModelPlan, TokenizerPlan]:
    """Adds the model's folders to the site's `locations`."""
    origin, base = _pin(key, weights, site), None
    if "adapter_config.json" in origin.files and "config.json" not in origin.files:
        config = json.loads((site.locate(origin) / "adapter_config.json").read_bytes())
        name = str(config.get("base_model_name_or_path"))
        named = (
            schema.Origin(path=name)
            if Path(name).is_dir()
            else schema.Origin(repo=name, revision=config.get("revision"))
        )
        base = _pin(f"{key}.base", named, site)
    serving = schema.project(schema.Serving, weights) if weights.engine != "transformers" else None
    has_tokenizer = origin.repo or any(name.startswith(("tokenizer", "vocab")) for name in origin.files)
    if not (has_tokenizer or base):
        raise KilnError(f"{key}: {weights.path} has no tokenizer's files.")
    options = schema.TokenizerOptions(trust_remote_code=weights.trust_remote_code)
    tokenizer = TokenizerPlan(base if base and not has_tokenizer else origin, options)
    return ModelPlan(origin, schema.project(schema.Loading, weights), serving, base=base), tokenizer


def _pin(key: str, origin: schema.Origin, site: Site) -> Pinned:
    if origin.repo:
        return Pinned(key, origin.repo, hub.resolve_commit(key, origin.repo, origin.revision or "main", "model", ()))
    # Nothing that the weights compute is stored, so they need no hash.
    folder = Path(str(origin.path)).absolute()
    site.locations[key] = str(folder)
    files = sorted({file for pattern in hub.TOKENIZER_FILES for file in folder.glob(pattern) if file.is_file()})
    return Pinned(key, files={file.relative_to(folder).as_posix(): file_sha256(file) for file in files})
