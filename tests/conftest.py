import gc
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings


def _has_room_in_memory():
    if not os.access("/dev/shm", os.W_OK):
        return False
    memory = os.statvfs("/dev/shm")
    return memory.f_bavail * memory.f_frsize > 8 * 2**30 and not memory.f_flag & os.ST_NOEXEC


# DVC rewrites its locks and commits to SQLite many times in each stage. On a busy disk, that is most of a test's time.
if "TMPDIR" not in os.environ and _has_room_in_memory():
    os.environ["TMPDIR"] = tempfile.tempdir = "/dev/shm"

# Set before any library reads them. Tests reach loopback only, model downloads aside.
_HOME = tempfile.TemporaryDirectory(prefix="tokenkiln-tests-")
os.environ.update(
    PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parent / "support/startup"), os.getenv("PYTHONPATH")])),
    TOKENKILN_CACHE=f"{_HOME.name}/cache",
    DVC_SITE_CACHE_DIR=f"{_HOME.name}/dvc",
    DVC_NO_ANALYTICS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_DATASETS_CACHE=f"{_HOME.name}/datasets",
    HF_MODULES_CACHE=f"{_HOME.name}/modules",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="dummy-key-id",
    AWS_SECRET_ACCESS_KEY="dummy-secret-key",
    AWS_DEFAULT_REGION="us-east-1",
    OMP_NUM_THREADS="1",
    GIT_AUTHOR_NAME="tests",
    GIT_COMMITTER_NAME="tests",
    GIT_AUTHOR_EMAIL="tests@example.invalid",
    GIT_COMMITTER_EMAIL="tests@example.invalid",
)
# Listing the trainer's options takes seconds, so pytest's workers share that part of the cache.
_OPTIONS = Path(os.environ.setdefault("TOKENKILN_TEST_OPTIONS", f"{_HOME.name}/training_args"))
_OPTIONS.mkdir(mode=0o700, exist_ok=True)
Path(_HOME.name, "cache").mkdir(mode=0o700)
Path(_HOME.name, "cache/training_args").symlink_to(_OPTIONS)
# A shell starts background jobs with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _shortcuts():
    from support.shortcuts import taken

    with taken():
        yield


@pytest.fixture
def kiln(tmp_path):
    from support.kiln import Kiln

    return Kiln.create(tmp_path / "workspace")


@pytest.fixture(scope="session")
def shared():
    folder = os.environ.get("TOKENKILN_TEST_DATA")
    if not folder:
        pytest.skip("TOKENKILN_TEST_DATA does not name the folder of public test files")
    return Path(folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random Llama over the character tokenizer."""
    from support.models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def any_tokenizer(tmp_path_factory):
    """A tokenizer for every template of `support.templates`."""
    from support.templates import shared_tokenizer

    return shared_tokenizer(tmp_path_factory.mktemp("any_tokenizer"))


def pytest_collection_modifyitems(items):
    """Files with long tests go first, so that no worker is left alone with one at the end."""
    long = ("test_train.py", "test_ray.py", "test_hub.py", "test_dvc.py")
    items.sort(key=lambda item: item.path.name not in long)


def pytest_collection_finish():
    """torch and transformers are imported by now, and every search for garbage would go through their objects."""
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_runtest_teardown():
    """Nor should those searches go through the libraries that tests have imported since."""
    gc.collect(1)
    gc.freeze()
