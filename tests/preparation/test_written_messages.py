"""What a writer says is trained as the message that it meant, or dropped with its cause."""

import json

import pytest
from support.kiln import chat
from support.speakers import Speaker, speaking_params
from support.templates import sources, tool

from tokenkiln.chat.reading import FAULTS
from tokenkiln.core.artifact import draft_artifact
from tokenkiln.preparation.samples import Generated

TOOLS = [tool("rain", town="string")]
CALL = '{"name": "rain", "arguments": {"town": "Cork"}}'
LONG = "Let me see. " * 60
SCRIPT = {
    "long": f"<think>\n{LONG}\n</think>\n\nOslo",
    "stops": "<think>\nQ: a town.\n</think>\n\nOslo\nQ: and Sweden?",
    "calls": f"<think>\n\n</think>\n\n<tool_call>\n{CALL}\n</tool_call>",
    "goes on": f"<tool_call>\n{CALL}\n</tool_call>\nI will tell you what it says.",
    "quotes": f"Send {CALL} yourself.",
    "abandons": "<think>\nOslo",
    "breaks": f"<tool_call>\n{CALL[:-9]}\n</tool_call>",
}
TRAINED = [
    f"<think>\n{LONG.strip()}\n</think>\n\nOslo",
    "<think>\nQ: a town.\n</think>\n\nOslo\n",
    f"<tool_call>{CALL}</tool_call>",
    f"I will tell you what it says.\n<tool_call>{CALL}</tool_call>",
    f"Send {CALL} yourself.",
]


@pytest.fixture
def speaker():
    server = Speaker(SCRIPT)
    yield server
    server.stop()


def generate(kiln, speaker, engine):
    params = speaking_params(kiln, speaker, engine, sources()["qwen3"])
    rows = [{"messages": chat(f"Case {name}?"), "tools": TOOLS} for name in SCRIPT]
    source = kiln.source(rows, "messages", generate=params.pop("models")["m"] | {"stop": "Q:"})
    kiln.run(params | {"sources": {"s": source}}, "tokenizer download generate format")
    return [text.removesuffix("<|im_end|>") for (text,) in kiln.targets()], kiln.ws.examples("s").manifest.dropped


@pytest.mark.parametrize("engine", ["vllm", "openai"])
def test_each_engine_gives_the_same_messages(kiln, speaker, engine):
    assert generate(kiln, speaker, engine) == (TRAINED, {FAULTS["broken_call"]: 1, FAULTS["unfinished_thought"]: 1})


def test_of_older_samples_only_those_that_were_stored_in_part_are_written_again(kiln, speaker):
    expected, generated = generate(kiln, speaker, "vllm"), Generated(kiln.data / "generated/s")
    calling = {"content": "", "tool_calls": [{"type": "function", "function": json.loads(CALL)}]}
    as_read_before = {
        "long": {"message": {"content": SCRIPT["long"][:500]}, "ended": "max_new_tokens", "tokens": 512},
        "stops": {"message": {"content": "<think>\n"}, "ended": "stop"},
        "goes on": {"message": calling},
        "quotes": {"message": calling | {"content": "Send"}, "tokens": 200},
        "abandons": {"message": {"content": SCRIPT["abandons"]}},
        "breaks": {"message": {"content": SCRIPT["breaks"]}},
    }
    lines = kiln.answered()
    for name, line in zip(SCRIPT, lines, strict=True):
        (answer,) = line["questions"][0]["answers"]
        del answer["fault"], answer["reasoning_tokens"]
        answer |= as_read_before.get(name, {})
        answer["message"]["role"] = "assistant"
    with draft_artifact(generated.path, kiln.root / "draft", "generated") as draft:
        (draft.path / "answers.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        draft.manifest = generated.manifest

    speaker.bodies.clear()
    assert generate(kiln, speaker, "vllm") == expected
    asked = "".join(map(speaker.decode, speaker.work()))
    assert [name for name in SCRIPT if f"Case {name}?" in asked] == ["long", "stops", "goes on", "quotes"]
