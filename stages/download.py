"""Copy one source's rows into data/raw, exactly as they are written.

python -m stages.download SOURCE [key=value ...]
"""

from tokenkiln import run_stage

if __name__ == "__main__":
    run_stage("download")
