"""Tokenize one task's prompts for one model into data/prompts.

python -m stages.pretokenize MODEL-TASK [key=value ...]
"""

from tokenkiln.config.plans import PretokenizePlan
from tokenkiln.stages.pretokenize.run import pretokenize
from tokenkiln.stages.runner import run

if __name__ == "__main__":
    run("pretokenize", PretokenizePlan, pretokenize)
