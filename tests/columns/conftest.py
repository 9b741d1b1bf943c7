import pytest

from sparkdl_sync.api import fitting
from tests import inline


@pytest.fixture(scope="module", autouse=True)
def gangs_in_this_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "on_spark", lambda master: inline.in_this_process)
        yield
