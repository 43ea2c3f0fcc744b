"""How a model is asked, for tasks and for generated answers alike."""

from tokenkiln.util.errors import KilnError

PLAIN_SUFFIX = "\n\nAnswer:\n"


def pick_mode(key: str, mode: str, model: str, has_template: bool) -> str:
    if mode == "chat" and not has_template:
        raise KilnError(
            f"{key}: chat needs a chat template, and the tokenizer of {model} has none. Set mode to auto, plain or raw."
        )
    if mode == "auto":
        return "chat" if has_template else "plain"
    return mode
