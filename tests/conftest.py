import os
import shutil
import tempfile

import pytest
from hypothesis import settings

# Before Prefect and podia are imported: keep both away from the user's own server, profiles and store.
HOME = tempfile.mkdtemp(prefix="podia-tests-")
for name in [name for name in os.environ if name.startswith("PREFECT_") or name == "PODIA_STORE"]:
    del os.environ[name]
os.environ |= {"PREFECT_HOME": f"{HOME}/prefect", "PODIA_HOME": f"{HOME}/podia"}
if not os.environ.get("PODIA_TEST_GPU"):
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}

import podia.tasks  # noqa: E402, F401

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """This file takes a third of the time, so one process starts on it while the other takes the rest."""
    items.sort(key=lambda item: item.path.name != "test_operations.py")


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def prefect_server():
    from prefect.testing.utilities import prefect_test_harness

    with prefect_test_harness(server_startup_timeout=180):
        yield
