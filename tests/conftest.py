import os
from pathlib import Path

import pytest
from support.devices import enter_cpu_mode, has_gpu

# Before anything imports vLLM, torch or Triton; child processes inherit it.
enter_cpu_mode()
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])),
)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def dummy():
    from vllm_sink.tools.bench.dummy import dummy_model

    with dummy_model("tiny") as model:
        yield model
