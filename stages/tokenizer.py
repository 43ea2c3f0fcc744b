"""Resolve the tokenizer and its chat template into data/tokenizer.

python -m stages.tokenizer [key=value ...]
"""

from tokenkiln import run_stage

if __name__ == "__main__":
    run_stage("tokenizer")
