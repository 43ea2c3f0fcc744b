"""What failed requests have cost stays in a source's budget."""

import pytest
from support.hosted import asked, completion, generate, writing

from tokenkiln import KilnError


def test_failed_requests_of_finished_runs_count(kiln, serve):
    broken = {"Q0"}
    billed = 200, {"choices": [], "usage": {"prompt_tokens": 20, "completion_tokens": 5}}
    server = serve(lambda body: billed if asked(body) in broken else completion())
    for spent in (205, 305):  # seven answers of 15 tokens, and in each run four attempts of 25
        made = generate(kiln, server, 8, max_total_tokens=300)
        assert made["prompt_tokens"] + made["tokens"] + made["extra_tokens"] == spent
    server.take()
    broken.clear()
    with pytest.raises(KilnError, match="its 300 are used up, with 305 spent"):
        generate(kiln, server, 8, max_total_tokens=300)
    assert not server.take()
    generate(kiln, server, 8, max_total_tokens=310)
    assert server.take() == ["Q0"]
    kiln.params(writing(kiln, server, 9, max_total_tokens=310))
    assert "320 of max_total_tokens (310) are spent" in kiln.cli("status")
