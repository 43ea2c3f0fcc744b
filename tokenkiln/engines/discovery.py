"""Finds the servers that hold an entry's model, by asking each one what it serves."""

import re
from pathlib import Path

import msgspec

from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import ModelPlan
from tokenkiln.engines import pool
from tokenkiln.engines.http import Client, Passing
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import warn
from tokenkiln.util.text import printable

_QUICK_ATTEMPTS = 3  # a server that is down at the start should not hold the run up for a minute


class _Served(msgspec.Struct):
    id: str
    root: str | None = None  # what the server was started with: a Hub name or a folder
    max_model_len: int | None = None
    parent: str | None = None  # an adapter's base model, whose max_model_len it shares


class _Listing(msgspec.Struct):
    data: list[_Served]


async def find_servers(client: Client, plan: ModelPlan, site: Site) -> list[pool.Server]:
    key, engine = plan.origin.key, plan.serving.engine if plan.serving else ""
    urls = list(dict.fromkeys(url.rstrip("/").removesuffix("/v1") for url in site.runtime.servers))
    if not urls:
        raise KilnError(
            f'{key}: engine {engine} needs a server. Set runtime.servers, such as ["http://127.0.0.1:8000"], '
            "or TOKENKILN_SERVERS."
        )
    found, others, silent = [], [], []
    for url, listing in zip(urls, await pool.all_of([_ask(client, url) for url in urls]), strict=True):
        if isinstance(listing, str):
            silent.append(f"{url} cannot be used: {listing}")
        elif served := next((served for served in listing if _is_meant(served, plan, site)), None):
            lengths = {each.id: each.max_model_len for each in listing}
            served.max_model_len = served.max_model_len or lengths.get(served.parent or "")
            found.append(_accept(url, served, plan))
        else:
            others.append(f"{url} serves {', '.join(map(_described, listing)) or 'nothing'}")
    if not found and not others:
        raise KilnError(printable(f"{key}: {'. '.join(silent)}. Start the server, and wait until it has loaded."))
    if not found:
        wanted = (plan.serving and plan.serving.served_as) or plan.origin.repo or site.locations.get(key)
        advice = f"If one of them is this model, set {key}.served_as to its name."
        raise KilnError(printable(f"{key}: no server holds {wanted}. {'. '.join(others + silent)}. {advice}"))
    for problem in silent:
        warn(f"{key}: {problem}. Going on without it.")
    return found


async def _ask(client: Client, url: str) -> list[_Served] | str:
    """The server's models, or why it gives none."""

    async def attempt() -> bytes:
        return await client.request(f"{url}/v1/models")

    try:
        try:
            content = await pool.patiently(attempt, pool.WAITS_S[:_QUICK_ATTEMPTS])
        except Passing as failure:
            if failure.status is None:
                raise
            content = await pool.patiently(attempt, pool.WAITS_S[_QUICK_ATTEMPTS:])
        return msgspec.json.decode(content, type=_Listing).data
    except Passing as failure:
        return str(failure) if failure.status else "nothing answers there"
    except KilnError as error:
        return str(error).rstrip(".")
    except msgspec.DecodeError:
        return "its /v1/models is no list of models"


def _hub_name(served: _Served) -> str | None:
    """The repository that the server was started with, by name or by its folder in the Hub's cache."""
    if cached := re.search(r"models--([\w.-]+?)--([\w.-]+)/snapshots/", served.root or ""):
        return f"{cached[1]}/{cached[2]}"
    return served.root if re.fullmatch(r"\w[\w.-]*/[\w.-]+", served.root or "") else None


def _described(served: _Served) -> str:
    origin = _hub_name(served) or served.root
    return served.id if origin in (None, served.id) else f"{served.id} (from {origin})"


def _is_meant(served: _Served, plan: ModelPlan, site: Site) -> bool:
    if plan.serving and plan.serving.served_as:
        return served.id == plan.serving.served_as
    names = [served.id, served.root or served.id]
    if repo := plan.origin.repo:
        return repo.lower() in map(str.lower, names) or _cached_commit(served, repo) is not None
    folder = Path(site.locations.get(plan.origin.key, site.root)).resolve()
    return any((site.root / name).resolve() == folder for name in names)


def _cached_commit(served: _Served, repo: str) -> str | None:
    """A server that was started on a folder of the Hub's cache shows the commit in that folder's name."""
    found = re.search(rf"models--{re.escape(repo.replace('/', '--'))}/snapshots/([0-9a-f]{{40}})", served.root or "")
    return found[1] if found else None


def _accept(url: str, served: _Served, plan: ModelPlan) -> pool.Server:
    origin = plan.origin
    if origin.repo and (commit := _cached_commit(served, origin.repo)) not in (None, origin.commit):
        raise KilnError(
            f"{origin.key}: {url} serves commit {commit}, but {origin.commit} is pinned. "
            f"Start vLLM with --revision {origin.commit}, or set {origin.key}.revision."
        )
    # Only a warning, since a quantised copy or a mirror has another name too.
    name = _hub_name(served) if origin.repo or origin.files else None
    if name and name.lower() != (origin.repo or "").lower() and not Path(name).is_dir():
        warn(f"{origin.key}: {url} serves {_described(served)}. Is that {origin.repo or 'the model in its path'}?")
    if not served.max_model_len and plan.serving and plan.serving.engine == "vllm":
        raise KilnError(f"{origin.key}: {url} gives no max_model_len for its model, so it is not a vLLM server.")
    return pool.Server(url, served.id, served.max_model_len or 0)
