"""Check params.yaml and conf/, pin their inputs, and write one plan for each stage into data/plans.

python -m stages.configure
"""

from tokenkiln import run_stage

if __name__ == "__main__":
    run_stage("configure")
