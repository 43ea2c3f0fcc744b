"""Fine-tune or distil one student into data/students.

python -m stages.train STUDENT [key=value ...]
"""

from tokenkiln import run_stage

if __name__ == "__main__":
    run_stage("train")
