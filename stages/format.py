"""Render, tokenize and mask one source into data/formatted.

python -m stages.format SOURCE [key=value ...]
"""

from tokenkiln import run_stage

if __name__ == "__main__":
    run_stage("format")
