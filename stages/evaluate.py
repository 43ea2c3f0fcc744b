"""Score one model's predictions against the task's answers into data/eval.

python -m stages.evaluate MODEL-TASK [key=value ...]
"""

from tokenkiln.config.plans import EvaluatePlan
from tokenkiln.stages.evaluate import evaluate
from tokenkiln.stages.runner import run

if __name__ == "__main__":
    run("evaluate", EvaluatePlan, evaluate)
