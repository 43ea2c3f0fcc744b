"""Note which teacher shards a student learns from, in data/assigned/STUDENT.

python -m stages.assign [STUDENT ...] [key=value ...]
"""

from tokenkiln import run_stage

if __name__ == "__main__":
    run_stage("assign")
