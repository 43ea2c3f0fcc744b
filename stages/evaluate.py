"""Score one model's predictions against the task's answers into data/eval.

python -m stages.evaluate MODEL-TASK [key=value ...]
"""

from tokenkiln import run_stage

if __name__ == "__main__":
    run_stage("evaluate")
