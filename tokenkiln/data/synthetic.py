"""Seeded puzzles with known answers. A puzzle belongs to training or to evaluation by its hash, whatever the seed."""

import hashlib
import random
import string
from collections.abc import Callable, Iterator
from itertools import cycle, product

from tokenkiln.core.errors import KilnError
from tokenkiln.core.json_values import Row
from tokenkiln.data.config import SyntheticConfig

DESCRIBING_COLUMNS = ("id", "family", "template", "depth")  # the columns beside the prompt and the answer
_ATTEMPTS = 2000


def _sum(rng: random.Random, depth: int) -> tuple[str, str]:
    terms = [rng.randrange(100) for _ in range(depth + 1)]
    return " + ".join(map(str, terms)), str(sum(terms))


def _reverse(rng: random.Random, depth: int) -> tuple[str, str]:
    letters = rng.choices(string.ascii_lowercase, k=depth + 2)
    return " ".join(letters), " ".join(reversed(letters))


def _sort(rng: random.Random, depth: int) -> tuple[str, str]:
    numbers = rng.sample(range(100), depth + 2)
    return " ".join(map(str, numbers)), " ".join(map(str, sorted(numbers)))


def _chain(rng: random.Random, depth: int) -> tuple[str, str]:
    decoy, *names = rng.sample(string.ascii_lowercase, depth + 2)
    value, other = rng.sample(range(100), 2)
    steps = [f"{decoy}={other}", f"{names[0]}={value}", *(f"{names[i + 1]}={names[i]}" for i in range(depth))]
    rng.shuffle(steps)
    return f"{names[-1]} if {', '.join(steps)}", str(value)


# family → its generator, and how a question and a command ask for it
_FAMILIES: dict[str, tuple[Callable[[random.Random, int], tuple[str, str]], str, str]] = {
    "sum": (_sum, "What is {}?", "Add up {}."),
    "reverse": (_reverse, "What is {} backwards?", "Reverse {}."),
    "sort": (_sort, "What is {} in rising order?", "Sort {}."),
    "chain": (_chain, "What is {}?", "Find {}."),
}


def _is_for_training(puzzle: str) -> bool:
    """Assign a puzzle to training or to evaluation by its hash. Three in four go to training."""
    return hashlib.sha256(puzzle.encode()).digest()[0] >= 64


def generate(spec: SyntheticConfig, for_training: bool) -> Iterator[Row]:
    """Yield `spec.n` distinct puzzles as rows, from the training set or from the evaluation set."""
    rng = random.Random(spec.seed)
    seen: set[str] = set()
    kinds = cycle(product(spec.templates, spec.depths, spec.families))
    for number, (template, depth, family) in zip(range(spec.n), kinds, strict=False):
        make, question, command = _FAMILIES[family]
        for _ in range(_ATTEMPTS):
            puzzle, answer = make(rng, depth)
            name = f"{family}: {puzzle}"
            if name not in seen and _is_for_training(name) == for_training:
                break
        else:
            raise KilnError(f"has run out of {family} puzzles of depth {depth}. Lower n, or add depths.")
        seen.add(name)
        prompts = {"terse": f"{name} =", "question": question.format(puzzle), "command": command.format(puzzle)}
        about = {"family": family, "template": template, "depth": depth}
        yield {"id": f"{family}-{number}", "prompt": prompts[template], "answer": answer, **about}
