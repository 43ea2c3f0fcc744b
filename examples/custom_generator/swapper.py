"""A generator that copies the puzzle and then edits its draft, and reports how many edits that took."""

from itertools import combinations
from typing import Any

from tokenkiln import GenerationRequest


class Swapper:
    def __init__(self, max_swaps: int) -> None:
        self.max_swaps = max_swaps

    def __call__(self, request: GenerationRequest) -> list[dict[str, Any]]:
        return [self._answer(request, request.decode(prompt)) for prompt in request.prompts]

    def _answer(self, request: GenerationRequest, prompt: str) -> dict[str, Any]:
        family, *words, _ = prompt.split()  # "sort: 31 7 52 ="
        draft = [(int(word) if family == "sort:" else -place, word) for place, word in enumerate(words)]
        swaps = 0
        for i, j in combinations(range(len(draft)), 2):
            if draft[i] > draft[j] and swaps < self.max_swaps:
                draft[i], draft[j] = draft[j], draft[i]
                swaps += 1
        tokens = request.encode(" ".join(word for _, word in draft))
        return {"tokens": [*tokens, min(request.end_ids)], "edits_per_token": swaps / len(tokens)}
