"""Have a model answer a source's prompts, into data/generated/SOURCE. For other sources it does nothing.

python -m stages.generate [SOURCE ...] [key=value ...]
"""

from tokenkiln import run_stage

if __name__ == "__main__":
    run_stage("generate")
