"""Check params.yaml and conf/, pin their inputs, and write one plan for each stage into data/plans.

python -m stages.configure
"""

from pathlib import Path

from tokenkiln.stages.configure.run import configure
from tokenkiln.util.errors import reported

if __name__ == "__main__":
    with reported():
        configure(Path.cwd())
