"""Write data/report/index.html, with the main figures as DVC metrics and plots.

python -m stages.report [key=value ...]
"""

from tokenkiln import run_stage

if __name__ == "__main__":
    run_stage("report")
