"""Store one teacher's most likely tokens for one source in data/logits.

python -m stages.logits TEACHER-SOURCE [key=value ...]
"""

from tokenkiln import run_stage

if __name__ == "__main__":
    run_stage("logits")
