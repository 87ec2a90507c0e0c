"""The compiled sink kernels against float64. The files are numbered so that the cheapest runs first."""

from dataclasses import replace

import pytest
import torch
from support.engine import Remote
from support.merge_case import CASES, check, forms

pytestmark = pytest.mark.gpu


def check_on_gpu(case):
    if case.is_fp8 and torch.cuda.get_device_capability() < (8, 9):
        case = replace(case, is_fp8=False)
    half = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    check(case, "cuda")
    for form in forms(replace(case, dtype=half)):
        check(form, "cuda")


@pytest.fixture(scope="module")
def gpu():
    with Remote(on_gpu=True) as child:
        yield child


@pytest.mark.parametrize("name", CASES)
def test_every_form_matches_float64(gpu, name):
    gpu.call(check_on_gpu, CASES[name])
