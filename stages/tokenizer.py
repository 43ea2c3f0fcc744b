"""Resolve the tokenizer and its chat template into data/tokenizer.

python -m stages.tokenizer [key=value ...]
"""

from tokenkiln.config.plans import TokenizerPlan
from tokenkiln.stages.runner import run
from tokenkiln.stages.tokenizer import save_tokenizer

if __name__ == "__main__":
    run("tokenizer", TokenizerPlan, save_tokenizer)
