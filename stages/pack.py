"""Clean, split, mix and pack every source into data/packed.

python -m stages.pack [key=value ...]
"""

from tokenkiln.config.plans import PackPlan
from tokenkiln.stages.pack.run import pack
from tokenkiln.stages.runner import run

if __name__ == "__main__":
    run("pack", PackPlan, pack)
