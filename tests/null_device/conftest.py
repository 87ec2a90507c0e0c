import pytest

pytest.register_assert_rewrite("null_device.checks")
