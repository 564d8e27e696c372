import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _own_feature_cache(tmp_path_factory):
    os.environ["PROBEROUTE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
