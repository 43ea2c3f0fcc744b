"""Run one model on one task's prompts into data/predictions.

python -m stages.predict MODEL-TASK [key=value ...]
"""

from tokenkiln.config.plans import PredictPlan
from tokenkiln.predict.run import predict
from tokenkiln.stage import run

if __name__ == "__main__":
    run("predict", PredictPlan, predict)
