"""Tokenize one task's prompts for one model into data/prompts.

python -m stages.pretokenize MODEL-TASK [key=value ...]
"""

from tokenkiln import run_stage

if __name__ == "__main__":
    run_stage("pretokenize")
