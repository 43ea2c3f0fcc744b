import pytest

from tokenkiln.distill.compute import ShardMaker


@pytest.fixture
def computed(monkeypatch):
    """The number of sequences in each shard that a teacher computes."""
    submit, sizes = ShardMaker.submit, []
    monkeypatch.setattr(ShardMaker, "submit", lambda self, work: sizes.append(len(work.rows)) or submit(self, work))
    return sizes
