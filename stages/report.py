"""Write data/report/index.html, with the main figures as DVC metrics and plots.

python -m stages.report [key=value ...]
"""

from tokenkiln.config.plans import ReportPlan
from tokenkiln.stages.report.run import report
from tokenkiln.stages.runner import run

if __name__ == "__main__":
    run("report", ReportPlan, report)
