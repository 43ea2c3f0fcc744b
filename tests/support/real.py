"""SmolLM2 as a local folder.

Its files are fetched by name, so these tests need no listing from the Hub, which not every mirror gives. The tests
on gpt2 and on the mock Hub cover `repo:`.
"""

import tempfile
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download

_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TOKENIZER = [
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]
_HOME = tempfile.TemporaryDirectory(prefix="tokenkiln-smol-")


@cache
def smol_folder(weights=False):
    folder = Path(tempfile.mkdtemp(dir=_HOME.name))
    for name in [*_TOKENIZER, "model.safetensors"] if weights else _TOKENIZER:
        (folder / name).symlink_to(hf_hub_download(_REPO, name))
    return str(folder)


def smol(weights=False):
    """As params.yaml names a tokenizer or a model."""
    return {"path": smol_folder(weights)}
