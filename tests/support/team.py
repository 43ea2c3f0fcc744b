"""Two people who share a workspace through git and a remote."""

import json

from support.kiln import Kiln


def teammate(kiln, folder, *remote):
    """A fresh clone with no caches. For the processes that it starts, the Hub is a closed port."""
    kiln.dvc("remote", "add", "--default", "--force", "shared", *remote or [folder / "remote"])
    kiln.commit()
    kiln.dvc("push", "--run-cache")
    kiln.shell("git", "clone", "-q", ".", folder / "elsewhere/clone")
    other = Kiln(folder / "elsewhere/clone")
    other.env = {
        "HF_HOME": str(folder / "hf"),
        "HF_ENDPOINT": "http://127.0.0.1:9",
        "TOKENKILN_CACHE": str(folder / "cache"),
    }
    return other


def edit(kiln, change):
    params = json.loads((kiln.root / "params.yaml").read_text())
    change(params)
    kiln.params(params)
