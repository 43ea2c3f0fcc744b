"""Render, tokenize and mask one source into data/formatted.

python -m stages.format SOURCE [key=value ...]
"""

from tokenkiln.config.plans import FormatPlan
from tokenkiln.stages.format.run import format_source
from tokenkiln.stages.runner import run

if __name__ == "__main__":
    run("format", FormatPlan, format_source)
