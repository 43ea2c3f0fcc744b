"""Speed and memory, each beside its baseline in one run. docs/benchmarks.md has the commands and the results."""

import os

# The tools that are compared with would report their use over the network.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0", DVC_NO_ANALYTICS="1")
