"""Target: `StatLoggerManager.__init__`, to put the policy's exporter ahead of the stock loggers.

Reason: a `vllm.stat_logger_plugins` entry point would turn stats on for every server, policy or not, and
the offline `LLM` does not load it.
Retired by: stat logger plugins that can decline an engine, and a field for them in `SchedulerStats`.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import PrometheusStatLogger, StatLoggerManager

from vllm_sink.metrics.exporter import SinkStatLogger
from vllm_sink.patches import wrap
from vllm_sink.policy import SinkPolicy


def install() -> None:
    wrap(StatLoggerManager, "__init__", _add_exporter)


def _add_exporter(
    original: Callable[..., None], self: StatLoggerManager, vllm_config: VllmConfig, *args: Any, **kwargs: Any
) -> None:
    original(self, vllm_config, *args, **kwargs)
    if policy := SinkPolicy.of(vllm_config):
        stock = next(logger for logger in self.stat_loggers if isinstance(logger, PrometheusStatLogger))
        self.stat_loggers.insert(0, SinkStatLogger(vllm_config, policy, stock))
