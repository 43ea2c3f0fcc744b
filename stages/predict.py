"""Run one model on one task's prompts into data/predictions.

python -m stages.predict MODEL-TASK [key=value ...]
"""

from tokenkiln.config.plans import PredictPlan
from tokenkiln.stages.predict.run import predict
from tokenkiln.stages.runner import run

if __name__ == "__main__":
    run("predict", PredictPlan, predict)
