"""A fixed text's log-probabilities: how a server's model is recognised, since it tells neither commit nor precision."""

import numpy as np

from tokenkiln.artifacts.probe import Probe

TEXT = (
    "The ferry left the harbour at 7:45, although fog still hid the lighthouse. Its captain asked: how many crates "
    "of lemons fit in 12 square metres? Nobody knew, so she wrote `total = sum(crate.area for crate in deck)` on a "
    "napkin.\nLe lendemain, la mer fut calme. In short, a kiln dries clay slowly, or else the pot cracks."
)

# The median and the mean difference, in nats. Half precision gives other values in every batch, and a mixture of
# experts now and then picks another expert for one token, so single tokens prove nothing.
_ALLOWED = {"float32": (0.002, 0.005), "half": (0.08, 0.15)}


def difference(expected: Probe, logprobs: np.ndarray, dtype: str) -> float | None:
    """The mean difference, if it is more than arithmetic in this dtype explains."""
    median, mean = _ALLOWED["float32" if dtype == "float32" else "half"]
    apart = np.abs(logprobs - np.array(expected.logprobs))
    return None if np.median(apart) <= median and apart.mean() <= mean else float(apart.mean())
