"""Turn one task's rows into prompts and answers in data/tasks.

python -m stages.task TASK [key=value ...]
"""

from tokenkiln.config.plans import TaskPlan
from tokenkiln.stages.runner import run
from tokenkiln.stages.task.run import prepare_task

if __name__ == "__main__":
    run("task", TaskPlan, prepare_task)
