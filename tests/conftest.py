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


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips", action="store_true", help="fail any test that skips, unless it is marked gpu"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not item.get_closest_marker("gpu"):
        _fail_if_skipped(report, item.config)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    _fail_if_skipped(report, collector.config)
    return report


def _fail_if_skipped(report, config):
    if report.skipped and config.getoption("--no-skips") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"--no-skips forbids this. {report.longrepr[-1]}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def dummy():
    from vllm_sink.tools.bench.dummy import dummy_model

    with dummy_model("tiny") as model:
        yield model
