"""Run one model on one task's prompts into data/predictions.

python -m stages.predict MODEL-TASK [key=value ...]
"""

from tokenkiln import run_stage

if __name__ == "__main__":
    run_stage("predict")
