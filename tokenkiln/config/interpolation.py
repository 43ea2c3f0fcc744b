"""Keeps a user's text from OmegaConf's ${...}, which could otherwise pull a secret from the environment."""

import re


def literal(value: object) -> object:
    """Escapes every ${ in the value. Backslashes before one are doubled, since they would escape it in turn."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda found: found[1] + found[1] + r"\${", value)
    return value
