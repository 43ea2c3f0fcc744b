"""Store one teacher's most likely tokens for one source in data/logits.

python -m stages.logits TEACHER-SOURCE [key=value ...]
"""

from tokenkiln.config.plans import LogitsPlan
from tokenkiln.stages.logits.run import store_logits
from tokenkiln.stages.runner import run

if __name__ == "__main__":
    run("logits", LogitsPlan, store_logits)
