"""Load a tokenizer in any form in which models are published, and save it in the form that `Tokenizer` reads.

transformers rebuilds a tokenizer's pipeline from its class, so tokenizer.json alone can give other ids than
`AutoTokenizer` does. Loading through transformers takes seconds and imports torch, so the result is kept in the user's
cache.
"""

import base64
import dataclasses
import importlib.util
import json
import pickle
import string
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tokenizers
from filelock import FileLock

from tokenkiln.chat.config import TokenizerPlan
from tokenkiln.chat.tokenizer import BYTE_PIECE, SpecialToken, Tokenizer, TokenizerManifest, TokenizerTraits
from tokenkiln.core import hub
from tokenkiln.core.artifact import Draft, draft_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError, nearest
from tokenkiln.core.files import digest, file_sha256, to_json, user_cache

ALPHABET = "\t\n " + "".join(sorted(string.digits + string.ascii_letters + string.punctuation))
_USUAL_NAMES = {
    "eos_token": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]"),
    "pad_token": ("<|pad|>", "<pad>", "[PAD]"),
}

_WITHOUT_TORCH = """
import pickle, sys
sys.modules["torch"] = None
sys.path, arguments = pickle.load(sys.stdin.buffer)
from tokenkiln.chat.tokenizer_loading import resolve_tokenizer
resolve_tokenizer(*pickle.loads(arguments))
"""

_Loaded = tuple[tokenizers.Tokenizer, Any]  # with transformers' wrapper of it, or None

_SAMPLE = "Hello, world! It costs 12.50 euros in Zürich.\nIs that right?"


def resolve_tokenizer(plan: TokenizerPlan | None, ctx: RunContext, without_torch: bool = False) -> Tokenizer:
    """Return the plan's tokenizer from the user's cache, building it if needed. None means the workspace's.

    With `without_torch`, a process that has not imported torch has another one build it.
    """
    if plan is None:
        return Tokenizer(ctx.input("tokenizer"), fast=ctx.runtime.fast_tokenizer)
    folder = _place_for([plan.origin.repo, plan.origin.commit, plan.origin.files], plan)
    if without_torch and "torch" not in sys.modules and not _is_whole(folder):
        _resolve_apart(plan, ctx)
    return _cached(folder, ctx, partial(_build, plan, ctx, None))


def tokenizer_from_object(given: Any, plan: TokenizerPlan, ctx: RunContext) -> Tokenizer:
    """Return the saved form of a tokenizer of transformers' or of `tokenizers`', as it is now in memory."""
    given = getattr(given, "tokenizer", given)  # a processor holds one
    wrapper = given if hasattr(given, "backend_tokenizer") else None
    if not isinstance(backend := wrapper.backend_tokenizer if wrapper is not None else given, tokenizers.Tokenizer):
        raise KilnError(f"tokenizer: give a name, a path or a fast tokenizer, and not {type(given).__name__}.")
    text = backend.to_str()
    traits = [wrapper.special_tokens_map, wrapper.chat_template, wrapper.name_or_path] if wrapper is not None else []
    build = partial(_build, plan, ctx, (tokenizers.Tokenizer.from_str(text), wrapper))
    return _cached(_place_for([text, repr(traits)], plan), ctx, build)


def _place_for(content: list[object], plan: TokenizerPlan) -> Path:
    template = plan.chat_template and list(plan.chat_template.files.values())
    deciding = [[*content, dataclasses.asdict(plan.options)], template]
    return user_cache("tokenizers") / digest([*deciding, version("transformers"), file_sha256(Path(__file__))])


def _is_whole(folder: Path) -> bool:
    with suppress(KilnError):
        Tokenizer(folder).check()
        return True
    return False


def _cached(folder: Path, ctx: RunContext, build: Callable[[Draft], None]) -> Tokenizer:
    with FileLock(folder.with_suffix(".lock")):
        if not _is_whole(folder):
            with draft_artifact(folder, folder.with_suffix(".draft"), "tokenizer") as draft:
                build(draft)
    return Tokenizer(folder, fast=ctx.runtime.fast_tokenizer)


def _resolve_apart(plan: TokenizerPlan, ctx: RunContext) -> None:
    """Build a tokenizer in a process that cannot import torch. If that fails, this process meets the error itself."""
    command = [sys.executable, "-P", "-c", _WITHOUT_TORCH]
    subprocess.run(command, input=pickle.dumps((sys.path, pickle.dumps((plan, ctx)))), capture_output=True, check=False)


def _build(plan: TokenizerPlan, ctx: RunContext, loaded: _Loaded | None, draft: Draft) -> None:
    if plan.options.tiktoken:
        spec, pieces = _tiktoken(plan, ctx, draft.path)
    else:
        spec, pieces = _hugging_face(plan, loaded or _load_backend(plan, ctx), draft.path)
    (draft.path / "pieces.bin").write_bytes(b"".join(pieces))
    (draft.path / "piece_offsets.bin").write_bytes(np.cumsum([0, *map(len, pieces)], dtype="<i8").tobytes())
    deciding = msgspec.to_builtins(spec)
    del deciding["chat_templates"]
    fingerprint = digest([deciding, {path.name: file_sha256(path) for path in draft.path.iterdir()}])
    if plan.chat_template:
        file = ctx.locate(plan.chat_template) / next(iter(plan.chat_template.files))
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


def _tiktoken(plan: TokenizerPlan, ctx: RunContext, out: Path) -> tuple[TokenizerTraits, list[bytes]]:
    from tiktoken_ext import openai_public

    if plan.origin.repo:
        folder = ctx.locate(plan.origin, ("merges.txt", "vocab.json"))
        twin = tokenizers.Tokenizer(
            tokenizers.models.BPE.from_file(*map(str, (folder / "vocab.json", folder / "merges.txt")))
        )
        twin.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        twin.decoder = tokenizers.decoders.ByteLevel()
        twin.add_special_tokens(["<|endoftext|>"])
        *ordinary, _ = _pieces(json.loads(twin.to_str()), twin.get_vocab())[0]
        twin.add_special_tokens(plan.options.add_special_tokens or [])
        twin.save(str(out / "tokenizer.json"), pretty=False)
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
    controls = dict(controls)
    for token in plan.options.add_special_tokens or ():
        controls.setdefault(token, ranks.get(token.encode(), max(*ranks.values(), *controls.values()) + 1))
    (out / "ranks.tiktoken").write_bytes(
        b"".join(b"%b %d\n" % (base64.b64encode(piece), ranks[piece]) for piece in ranks)
    )
    by_id = {rank: piece for piece, rank in ranks.items()} | {token: text.encode() for text, token in controls.items()}
    named = _name_tokens(plan, {}, controls)
    spec = TokenizerTraits(
        tiktoken_pattern=pattern,
        named_tokens=named,
        controls={text: SpecialToken(token, False, False) for text, token in controls.items()},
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


def _load_backend(plan: TokenizerPlan, ctx: RunContext) -> _Loaded:
    """Return the `tokenizers` object and, where the files describe one, transformers' wrapper of that object."""
    if plan.options.char:
        return _characters(), None
    folder = ctx.locate(plan.origin, hub.TOKENIZER_FILES)
    names = list(plan.origin.files)
    if len(names) == 1 and names[0] != "tekken.json" and not names[0].endswith(".model"):
        try:
            return tokenizers.Tokenizer.from_file(str(folder / names[0])), None
        except Exception as error:  # `tokenizers` raises nothing more specific
            raise KilnError(f"{plan.origin.key}: no fast tokenizer could be loaded from it: {error}") from None
    wrapper = _load_published(plan.origin.key, folder, plan.options.trust_remote_code)
    return wrapper.backend_tokenizer, wrapper


def _not_yet_special(backend: tokenizers.Tokenizer, tokens: list[str]) -> list[str]:
    """Leave out tokens that are special already, since adding one again resets how it treats whitespace."""
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    return [token for token in tokens if token not in special]


def _hugging_face(plan: TokenizerPlan, loaded: _Loaded, out: Path) -> tuple[TokenizerTraits, list[bytes]]:
    backend, wrapper = loaded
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
    controls = {token["content"]: SpecialToken(token["id"], token["lstrip"], token["rstrip"]) for token in special}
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
        chat_templates=_chat_templates(plan.origin.key, wrapper) if wrapper else {},
    )
    return spec, pieces


def _pieces(graph: dict[str, Any], vocabulary: dict[str, int]) -> tuple[list[bytes], bool]:
    """Return each id's bytes, and whether joining such bytes gives a text back, which is not so for WordPiece."""
    steps = json.dumps([graph["pre_tokenizer"], graph["decoder"]], ensure_ascii=False)
    byte_level, spaces = '"ByteLevel"' in steps, "\u2581" in steps
    # A byte-level vocabulary spells a visible byte as itself, and the others as characters from U+0100 on.
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = {256 + i: byte for i, byte in enumerate(sorted(set(range(256)) - set(visible)))}
    # Gemma's runs of spaces are added tokens, but are spelt as its other pieces are.
    added = {token["content"] for token in graph["added_tokens"] if not spaces or token["content"].strip("\u2581")}
    pieces = [b""] * (max(vocabulary.values()) + 1)
    for text, token in vocabulary.items():
        if text in added:
            pieces[token] = text.encode()
        elif byte_level:
            pieces[token] = text.translate(hidden).encode("latin-1", errors="replace")
        elif graph["model"].get("byte_fallback") and BYTE_PIECE.fullmatch(text):
            pieces[token] = bytes.fromhex(text[3:5])
        else:
            pieces[token] = (text.replace("\u2581", " ") if spaces else text).encode()
    return pieces, byte_level or spaces or '"Fuse"' in steps


def _load_published(key: str, folder: Path, trust_remote_code: bool) -> Any:
    """Load a model's tokenizer with `AutoTokenizer`, and explain what is missing if that fails."""
    from transformers import AutoTokenizer

    # With mistral-common installed, transformers would prefer it, and it has no `tokenizers` object and no template.
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code, "mistral_format": False}
    sentencepiece = None
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "vocab.txt")):
        if (folder / "tekken.json").exists():
            _require(key, "tekken.json", {"mistral_common": "mistral-common"})
            options |= {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}  # which that file leaves unsaid
        elif sentencepiece := next(filter(_is_sentencepiece, sorted(folder.glob("*.model"))), None):
            _require(key, sentencepiece.name, {"sentencepiece": "sentencepiece", "google.protobuf": "protobuf"})
        elif not trust_remote_code and not [*folder.glob("*.model"), *folder.glob("*.tiktoken"), *folder.glob("*.py")]:
            raise KilnError(
                f"{key}: it has no tokenizer.json, and no vocabulary that one can be made from. "
                "Name a copy of the model in transformers' format."
            )
    try:
        wrapper = AutoTokenizer.from_pretrained(folder, **options)
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise KilnError(f"{key}: no fast tokenizer could be loaded from it: {error}") from None
    if not hasattr(wrapper, "backend_tokenizer"):
        raise KilnError(
            f"{key}: its tokenizer, {type(wrapper).__name__}, has no form for the `tokenizers` library. "
            "Name a copy that has a tokenizer.json."
        )
    if sentencepiece:
        _require_same_ids(key, wrapper, sentencepiece)
    return wrapper


def _is_sentencepiece(file: Path) -> bool:
    """Tell a SentencePiece model from tiktoken's ranks, which are published as .model files too."""
    with file.open("rb") as content:
        return content.read(1) == b"\n"  # protobuf's tag for the first piece


def _require(key: str, file: str, packages: dict[str, str]) -> None:
    for module in packages:
        if not (importlib.util.find_spec(module.partition(".")[0]) and importlib.util.find_spec(module)):
            raise KilnError(
                f"{key}: it has {file} but no tokenizer.json. To convert it, run "
                f"`pip install {' '.join(packages.values())}`."
            )


def _require_same_ids(key: str, wrapper: Any, model_file: Path) -> None:
    """Raise an error if converting a SentencePiece model lost the space that starts a text."""
    from sentencepiece import SentencePieceProcessor

    expected = SentencePieceProcessor(str(model_file)).encode(_SAMPLE, out_type=str)
    found = wrapper.tokenize(_SAMPLE)
    if found[:1] != expected[:1] and not (model_file.parent / "tokenizer_config.json").exists():
        raise KilnError(
            f"{key}: converted, its {model_file.name} starts a text with {found[0]!r} in place of {expected[0]!r}. "
            'Add the model\'s tokenizer_config.json, or one such as {"tokenizer_class": "LlamaTokenizer"}.'
        )


def _chat_templates(key: str, wrapper: Any) -> dict[str, str]:
    """Return a model's chat templates by name, including those in a multimodal model's chat_template.json."""
    own = wrapper.chat_template or {}
    templates = {"default": own} if isinstance(own, str) else dict(own)
    file = Path(wrapper.name_or_path) / "chat_template.json"
    if "default" not in templates and file.exists():
        try:
            listed = json.loads(file.read_bytes())["chat_template"]
            named = {"default": listed} if isinstance(listed, str) else {t["name"]: t["template"] for t in listed}
        except (ValueError, KeyError, TypeError):
            raise KilnError(f'{key}: its chat_template.json is not of the form {{"chat_template": "..."}}.') from None
        templates = named | templates
    return templates
