import gc

import pytest


@pytest.fixture
def quick_collections():
    """A manager collects garbage as it stops, which takes long with all that tests import."""
    gc.freeze()
    yield
    gc.unfreeze()
