"""Turn one task's rows into prompts and answers in data/tasks.

python -m stages.task TASK [key=value ...]
"""

from tokenkiln import run_stage

if __name__ == "__main__":
    run_stage("task")
