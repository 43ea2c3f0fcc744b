"""Clean, split, mix and pack every source into data/packed.

python -m stages.pack [key=value ...]
"""

from tokenkiln import run_stage

if __name__ == "__main__":
    run_stage("pack")
