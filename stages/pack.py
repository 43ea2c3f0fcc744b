"""Clean, split, mix and pack every source into data/packed.

python -m stages.pack [key=value ...]
"""

from tokenkiln.config.plans import PackPlan
from tokenkiln.pack.run import pack
from tokenkiln.stage import run

if __name__ == "__main__":
    run("pack", PackPlan, pack)
