"""The small GPUs, with the least shared memory."""

import pytest

from null_device.checks import Checks
from null_device.setups import setups_on

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", setups_on("l4", "t4"), scope="class")
class TestSetups(Checks):
    pass
