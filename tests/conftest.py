import pytest
from hypothesis import HealthCheck, settings

from nnrepro.runners.judge import Judge

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def judge():
    with Judge() as shared:
        yield shared
