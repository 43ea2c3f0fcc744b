"""Score one model or student on every task: pretokenize, predict and evaluate, with one load of the model.

python -m stages.score MODEL [key=value ...]
"""

from tokenkiln import run_stage

if __name__ == "__main__":
    run_stage("score")
