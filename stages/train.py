"""Fine-tune or distil one student into data/students.

python -m stages.train STUDENT [key=value ...]
"""

from tokenkiln.config.plans import TrainPlan
from tokenkiln.stages.runner import run
from tokenkiln.stages.train.run import train

if __name__ == "__main__":
    run("train", TrainPlan, train)
