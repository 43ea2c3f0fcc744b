"""Copy one source's rows into data/raw, exactly as they are written.

python -m stages.download SOURCE [key=value ...]
"""

from tokenkiln.config.plans import DownloadPlan
from tokenkiln.stages.download import download
from tokenkiln.stages.runner import run

if __name__ == "__main__":
    run("download", DownloadPlan, download)
