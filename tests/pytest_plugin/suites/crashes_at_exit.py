import atexit
import os

import pytest


@pytest.mark.safeload(per=os.environ["PER"])
def test_it():
    atexit.register(os.abort)
