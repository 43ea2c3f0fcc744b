"""Turns a tokenizer's settings into a saved `Tokenizer`.

transformers rebuilds a tokenizer's pipeline from its class, so `tokenizer.json` alone can give other ids than
`AutoTokenizer` does. That takes seconds and imports torch, so the result is kept in the user's cache.
"""

import base64
import dataclasses
import json
import re
import string
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tokenizers
from filelock import FileLock

from tokenkiln.artifacts.folder import Draft, drafting
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.tokenizer import Control, TokenizerManifest, TokenizerTraits
from tokenkiln.config.plans import TokenizerPlan
from tokenkiln.tokenization import published
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util import hub
from tokenkiln.util.errors import KilnError, nearest
from tokenkiln.util.files import digest, file_sha256, to_json, user_cache
from tokenkiln.util.terminal import warn

ALPHABET = "\t\n " + "".join(sorted(string.digits + string.ascii_letters + string.punctuation))
_USUAL_NAMES = {
    "eos_token": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]"),
    "pad_token": ("<|pad|>", "<pad>", "[PAD]"),
}


def require_same_tokenizer(data: Tokenizer, own: TokenizerPlan | None, site: Site, key: str) -> Tokenizer | None:
    """Returns the model's own, which may be shorter or longer."""
    if not own:
        warn(f"{key}: it has no tokenizer files, so nothing shows that it reads the data's ids as they are meant.")
        return None
    tokenizer = resolve_tokenizer(own, site)
    data.require_same_ids(tokenizer, key)
    return tokenizer


def resolve_tokenizer(plan: TokenizerPlan | None, site: Site) -> Tokenizer:
    """With no plan, the workspace's own."""
    if plan is None:
        return Tokenizer(site.input("tokenizer"), fast=site.runtime.fast_tokenizer)
    content = [plan.origin.repo, plan.origin.commit, plan.origin.files, dataclasses.asdict(plan.options)]
    template = plan.chat_template and list(plan.chat_template.files.values())
    code = [file_sha256(Path(file)) for file in (__file__, published.__file__)]
    key = digest([content, template, version("transformers"), code])
    folder = user_cache("tokenizers") / key
    with FileLock(folder.with_suffix(".lock")):
        try:
            Tokenizer(folder).check()
        except KilnError:
            with drafting(folder, folder.with_suffix(".draft"), "tokenizer") as draft:
                _build(plan, site, draft)
    return Tokenizer(folder, fast=site.runtime.fast_tokenizer)


def _build(plan: TokenizerPlan, site: Site, draft: Draft) -> None:
    spec, pieces = _tiktoken(plan, site, draft.path) if plan.options.tiktoken else _hugging_face(plan, site, draft.path)
    (draft.path / "pieces.bin").write_bytes(b"".join(pieces))
    (draft.path / "piece_offsets.bin").write_bytes(np.cumsum([0, *map(len, pieces)], dtype="<i8").tobytes())
    deciding = msgspec.to_builtins(spec)
    del deciding["chat_templates"]
    fingerprint = digest([deciding, {path.name: file_sha256(path) for path in draft.path.iterdir()}])
    if plan.chat_template:
        file = site.locate(plan.chat_template) / next(iter(plan.chat_template.files))
        spec.chat_templates = {"default": file.read_text(encoding="utf-8-sig")}
    (draft.path / "spec.json").write_bytes(to_json(msgspec.to_builtins(spec)))
    draft.manifest = TokenizerManifest(fingerprint=fingerprint, vocab_size=len(pieces))


def _name_tokens(plan: TokenizerPlan, named: dict[str, str], vocabulary: dict[str, int]) -> dict[str, str]:
    for name, usual in _USUAL_NAMES.items():
        chosen = getattr(plan.options, name)
        if chosen and chosen not in vocabulary:
            hint = nearest(chosen, [token for token in vocabulary if token[:1] in "<["][:500])
            raise KilnError(f'{plan.origin.key}.{name}: the tokenizer has no token "{chosen}". {hint}')
        found = chosen or named.get(name) or next((token for token in usual if token in vocabulary), None)
        found = found or named.get("eos_token")  # the end token serves for padding too
        if not found:
            raise KilnError(f"{plan.origin.key}: the tokenizer names no end token. Set {plan.origin.key}.eos_token.")
        named[name] = found
    return dict(sorted(named.items()))


def _tiktoken(plan: TokenizerPlan, site: Site, out: Path) -> tuple[TokenizerTraits, list[bytes]]:
    from tiktoken_ext import openai_public

    if plan.origin.repo:
        folder = site.locate(plan.origin, ("merges.txt", "vocab.json"))
        twin = tokenizers.Tokenizer(
            tokenizers.models.BPE.from_file(*map(str, (folder / "vocab.json", folder / "merges.txt")))
        )
        twin.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        twin.decoder = tokenizers.decoders.ByteLevel()
        twin.add_special_tokens(["<|endoftext|>"])
        twin.save(str(out / "tokenizer.json"), pretty=False)
        *ordinary, _ = _pieces(json.loads(twin.to_str()), twin.get_vocab())[0]
        ranks = {piece: rank for rank, piece in enumerate(ordinary)}
        pattern, controls = openai_public.r50k_pat_str, {"<|endoftext|>": len(ranks)}
    else:
        import tiktoken

        try:
            encoding = tiktoken.get_encoding(str(plan.options.tiktoken))
        except OSError as error:
            raise KilnError(
                f"{plan.origin.key}.tiktoken: tiktoken could not download {plan.options.tiktoken} "
                f"({type(error).__name__}). Check the connection, or point TIKTOKEN_CACHE_DIR at a copy."
            ) from None
        ranks, pattern, controls = encoding._mergeable_ranks, encoding._pat_str, encoding._special_tokens
    (out / "ranks.tiktoken").write_bytes(
        b"".join(b"%b %d\n" % (base64.b64encode(piece), ranks[piece]) for piece in ranks)
    )
    by_id = {rank: piece for piece, rank in ranks.items()} | {token: text.encode() for text, token in controls.items()}
    named = _name_tokens(plan, {}, controls)
    spec = TokenizerTraits(
        tiktoken_pattern=pattern,
        named_tokens=named,
        controls={text: Control(token, False, False) for text, token in controls.items()},
        bos_id=None,
        type_id=None,
        pieces_are_exact=True,
        prefix_after_control=False,
        eos_id=controls[named["eos_token"]],
        pad_id=controls[named["pad_token"]],
        chat_templates={},
    )
    return spec, [by_id.get(token, b"") for token in range(max(by_id) + 1)]


def _characters() -> tokenizers.Tokenizer:
    vocabulary = {token: number for number, token in enumerate(["<|pad|>", "<|endoftext|>", *ALPHABET])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.Fuse()
    return backend


def _load(plan: TokenizerPlan, site: Site) -> tuple[tokenizers.Tokenizer, Any]:
    """The `tokenizers` object and, where the files describe one, transformers' wrapper of it."""
    if plan.options.char:
        return _characters(), None
    folder = site.locate(plan.origin, hub.TOKENIZER_FILES)
    names = list(plan.origin.files)
    if len(names) == 1 and names[0] != "tekken.json" and not names[0].endswith(".model"):
        try:
            return tokenizers.Tokenizer.from_file(str(folder / names[0])), None
        except Exception as error:  # `tokenizers` raises nothing more specific
            raise KilnError(f"{plan.origin.key}: no fast tokenizer could be loaded from it: {error}") from None
    wrapper = published.load_tokenizer(plan.origin.key, folder, plan.options.trust_remote_code)
    return wrapper.backend_tokenizer, wrapper


def _not_yet_special(backend: tokenizers.Tokenizer, tokens: list[str]) -> list[str]:
    """Adding one again would reset how it treats whitespace."""
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    return [token for token in tokens if token not in special]


def _hugging_face(plan: TokenizerPlan, site: Site, out: Path) -> tuple[TokenizerTraits, list[bytes]]:
    backend, wrapper = _load(plan, site)
    backend.no_truncation()
    backend.no_padding()
    named = (
        {name: token for name, token in wrapper.special_tokens_map.items() if isinstance(token, str)} if wrapper else {}
    )
    backend.add_special_tokens(_not_yet_special(backend, plan.options.add_special_tokens or []))
    named = _name_tokens(plan, named, backend.get_vocab())
    probe = backend.encode("a", add_special_tokens=True)
    bos_id = probe.ids[0] if len(probe.ids) > 1 and probe.special_tokens_mask[0] else None
    if bos_id is not None:
        named.setdefault("bos_token", probe.tokens[0])
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([token for token in named.values() if token not in added])

    graph = json.loads(backend.to_str())
    if graph["model"].get("dropout"):
        graph["model"]["dropout"] = None
    for token in graph["added_tokens"]:
        # One that swallows whitespace is markup too, whatever its flag: matched in data, it would lose text.
        token["special"] |= token["content"] in named.values() or token["lstrip"] or token["rstrip"]
    (out / "tokenizer.json").write_text(json.dumps(graph, ensure_ascii=False), encoding="utf-8")
    pieces, exact = _pieces(graph, backend.get_vocab())
    after_control = backend.encode(named["eos_token"] + "a", add_special_tokens=False).ids[1:]
    special = [token for token in graph["added_tokens"] if token["special"]]
    controls = {token["content"]: Control(token["id"], token["lstrip"], token["rstrip"]) for token in special}
    spec = TokenizerTraits(
        tiktoken_pattern=None,
        named_tokens=named,
        controls=controls,
        bos_id=bos_id,
        type_id=probe.type_ids[-1] if wrapper and "token_type_ids" in wrapper.model_input_names else None,
        pieces_are_exact=exact,
        prefix_after_control=after_control == backend.encode("a", add_special_tokens=False).ids,
        eos_id=controls[named["eos_token"]].id,
        pad_id=controls[named["pad_token"]].id,
        chat_templates=published.chat_templates(plan.origin.key, wrapper) if wrapper else {},
    )
    return spec, pieces


def _pieces(graph: dict[str, Any], vocabulary: dict[str, int]) -> tuple[list[bytes], bool]:
    """Each id's bytes, and whether joining them gives the text back, as it does not for WordPiece."""
    steps = json.dumps([graph["pre_tokenizer"], graph["decoder"]], ensure_ascii=False)
    byte_level, spaces = '"ByteLevel"' in steps, "\u2581" in steps
    # A byte-level vocabulary spells a visible byte as itself, and the others as characters from U+0100 on.
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = {256 + i: byte for i, byte in enumerate(sorted(set(range(256)) - set(visible)))}
    added = {token["content"] for token in graph["added_tokens"]}
    pieces = [b""] * (max(vocabulary.values()) + 1)
    for text, token in vocabulary.items():
        if text in added:
            pieces[token] = text.encode()
        elif byte_level:
            pieces[token] = text.translate(hidden).encode("latin-1", errors="replace")
        elif graph["model"].get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            pieces[token] = bytes.fromhex(text[3:5])
        else:
            pieces[token] = (text.replace("\u2581", " ") if spaces else text).encode()
    return pieces, byte_level or spaces or '"Fuse"' in steps
