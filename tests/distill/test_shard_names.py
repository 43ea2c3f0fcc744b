"""A teacher pass is found again by its plan's bytes and its shards' names. If either changes, users repeat the pass.

The values here are those of the first release. Never update them to make a test pass.
"""

import hashlib

import pytest
from support.kiln import CHARS, pairs

from tokenkiln.distill.sharding import shards

HUB = {"repo": "org/model", "revision": "a" * 40}
LOCAL = {"path": "m"}
EVERY_OPTION = {
    "dtype": "bfloat16",
    "top_k": 8,
    "min_prob": 0.001,
    "temperature": 2,
    "positions": "all",
    "store_dtype": "float32",
    "limit": 9,
}


def names_and_plan(kiln, teacher):
    kiln.write("m/config.json", "{}")
    kiln.write("m/model.safetensors", "weights")
    params = CHARS | {"sources": {"s": kiln.source(pairs(12))}, "teachers": {"t": teacher | {"shard_rows": 8}}}
    plan = kiln.run(params, "download tokenizer format").plans["logits", "t-s"].scoring
    names = [work.file.removesuffix(".safetensors") for work in shards(kiln.ws.examples("s"), plan, 99)]
    return names, hashlib.sha256((kiln.data / "plans/logits/t-s.json").read_bytes()).hexdigest()[:16]


@pytest.mark.parametrize(
    ("teacher", "names", "plan"),
    [
        (HUB, ["64f6505b437a2647c1695bc9e9a3fdf7", "646401b1f36fb476bc86faa999eb0ed1"], "d6f0f4f6eac939e0"),
        (LOCAL, ["ab3857c0260d0f69ebff078b6fd5b9bb", "e54c3be517fe3f1637892375b48f0249"], "c853d36c25917385"),
        (HUB | EVERY_OPTION, ["8ef7914c2dcf6ddbb71b6da41d925061"], "76135484cde97d7f"),
        (LOCAL | EVERY_OPTION, ["2b5b1f94b57e58b6c8c1adf5c236342a"], "19adb476ab83de4f"),
    ],
)
def test_shards_and_plans_keep_the_names_of_the_first_release(kiln, teacher, names, plan):
    assert names_and_plan(kiln, teacher) == (names, plan)


def test_chat_templates_in_a_teachers_folder_do_not_rename_its_shards(kiln):
    kiln.write("m/additional_chat_templates/tool_use.jinja", "tools")
    assert names_and_plan(kiln, LOCAL)[0][0] == "ab3857c0260d0f69ebff078b6fd5b9bb"
