"""The sink kernels in Triton's interpreter, against float64."""

import pytest
from support.merge_case import CASES, check, forms


@pytest.mark.parametrize("name", CASES)
def test_every_form_matches_float64(name):
    for case in forms(CASES[name]):
        check(case)
