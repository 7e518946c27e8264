"""Settings for all tests, and the real data."""

import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["NO_GCE_CHECK"] = "true"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--stack", action="append", default=[], help="also run tests/stacks/STACK")


def pytest_ignore_collect(collection_path, config):
    """A folder of tests/stacks needs packages of its own, so it runs only when it is named."""
    if collection_path.parent.name == "stacks" and collection_path.name not in config.getoption(
        "stack"
    ):
        return True
    return None


@pytest.fixture(scope="session")
def real_data():
    """Excerpts of published datasets, which are not part of the repository."""
    default = Path(__file__).resolve().parents[2] / "shared/data"
    folder = Path(os.environ.get("RWRL_DATA_TEST_FILES", default))
    if not folder.is_dir():
        pytest.skip(f"the real data is not at {folder}; set RWRL_DATA_TEST_FILES")
    return folder


@pytest.fixture(scope="session")
def real_rwrl(real_data):
    return real_data / "rwrl/combined_challenge_none/cartpole/swingup/1_percent"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = (
            "failed",
            f"No test may be skipped in CI: {report.longrepr}",
        )
    return report
