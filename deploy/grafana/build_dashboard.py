"""Prints the Grafana dashboard: python deploy/grafana/build_dashboard.py > deploy/grafana/dashboard.json"""

from grafana_foundation_sdk.builders import common, dashboard, prometheus, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import DataSourceRef, StackingMode
from grafana_foundation_sdk.models.dashboard import (
    DashboardCursorSync,
    DataTransformerConfig,
    VariableRefresh,
)
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

DATASOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
# Grafana escapes the values of a multi-value variable for a regular expression.
SELECTED = '{namespace=~"$namespace",job=~"$job",model_name=~"$model_name"}'
SETTINGS = (
    "sink_tokens, window, stream_limit, max_sink_tokens, pin, overflow, recall_tokens, full_layers, "
    "horizon_windows"
)


def total(metric: str) -> str:
    return f"sum({metric}{SELECTED})"


def rate(metric: str, by: str = "") -> str:
    return f"sum{by and f' by ({by}) '}(rate({metric}{SELECTED}[$__rate_interval]))"


def quantiles(histogram: str) -> dict[str, str]:
    buckets = rate(f"{histogram}_bucket", by="le")
    return {f"p{percent}": f"histogram_quantile({percent / 100}, {buckets})" for percent in (50, 90, 99)}


def graph(title: str, unit: str, description: str, queries: dict[str, str]) -> timeseries.Panel:
    targets = [
        prometheus.Dataquery().ref_id(ref).legend_format(legend).expr(query)
        for ref, (legend, query) in zip("ABCDEF", queries.items(), strict=False)
    ]
    panel = timeseries.Panel().title(title).description(description).datasource(DATASOURCE)
    legend = common.VizLegendOptions().show_legend(True)
    return panel.unit(unit).min(0).fill_opacity(10).legend(legend).span(8).height(8).targets(targets)


def settings() -> table.Panel:
    query = prometheus.Dataquery().ref_id("A").instant().format(PromQueryFormat.TABLE)
    query.expr(f"count by (namespace, job, model_name, {SETTINGS}) (vllm_sink_policy_info{SELECTED})")
    columns = {"excludeByName": {"Time": True}, "renameByName": {"Value": "engines"}}
    panel = table.Panel().title("Settings").datasource(DATASOURCE).span(24).height(5).with_target(query)
    panel.description("Two rows for one job mean that its replicas disagree, as during a rollout.")
    return panel.with_transformation(DataTransformerConfig(id_val="organize", options=columns))


def eviction() -> list[timeseries.Panel]:
    return [
        graph(
            "Evicted tokens",
            "suffix: tokens/s",
            "Tokens that leave the window, counted once for a chat. The model has forgotten them.",
            {"{{model_name}}": rate("vllm_sink_evicted_tokens_total", by="model_name")},
        ),
        graph(
            "Evicted blocks",
            "suffix: blocks/s",
            "Whole KV blocks of evicted tokens.",
            {"{{model_name}}": rate("vllm_sink_evicted_blocks_total", by="model_name")},
        ),
        graph(
            "Requests with forgotten text",
            "reqps",
            "Evicted: the answer started with part of the prompt out of view. Cut: messages were dropped. "
            "Clipped: the middle of an oversized message was removed.",
            {
                "evicted": rate("vllm_sink_evicted_context_requests_total"),
                "cut": rate("vllm_sink_cut_requests_total"),
                "clipped": rate("vllm_sink_clipped_requests_total"),
            },
        ),
        graph(
            "Streams",
            "short",
            "Evicting streams are the running ones that have outgrown their pin plus the window.",
            {
                "evicting": total("vllm_sink_evicting_streams"),
                "running": total("vllm:num_requests_running"),
                "waiting": total("vllm:num_requests_waiting"),
            },
        ),
    ]


def memory() -> list[timeseries.Panel]:
    return [
        graph(
            "KV blocks",
            "short",
            "Free blocks include the cached windows of chats that are between turns.",
            {kind: total(f"vllm_sink_{kind}_blocks") for kind in ("pinned", "window", "free")},
        ).stacking(common.StackingConfig().mode(StackingMode.NORMAL)),
        graph(
            "KV memory saved",
            "bytes",
            "What full attention would need on top for the running streams, on one worker of each engine.",
            {"saved": total("vllm_sink_saved_bytes")},
        ),
        graph(
            "Stream length",
            "short",
            "Prompt plus output tokens of finished streams.",
            quantiles("vllm_sink_stream_length_tokens"),
        ),
    ]


def reuse() -> list[timeseries.Panel]:
    hits = rate("vllm:prefix_cache_hits_total")
    return [
        graph(
            "Prefix hits",
            "percentunit",
            "The share of prompt tokens that a cached prefix covered. It falls when chats change replicas.",
            {"hit rate": f"{hits} / {rate('vllm:prefix_cache_queries_total')}"},
        ).max(1),
        graph(
            "Prompt tokens",
            "suffix: tokens/s",
            "Computed tokens cost time. Cached ones, and those that the horizon skips, do not.",
            {
                "computed": rate("vllm_sink_computed_prompt_tokens_total"),
                "cached": hits,
                "skipped": rate("vllm_sink_skipped_prompt_tokens_total"),
            },
        ),
        graph(
            "Preemptions",
            "ops",
            "Streams that lost their blocks to others and must compute them again.",
            {"preemptions": rate("vllm:num_preemptions_total")},
        ),
    ]


def parking() -> list[timeseries.Panel]:
    return [
        graph(
            "Parked chats resuming",
            "reqps",
            "Requests that loaded their pin or window from host memory. Needs --kv-offloading-size.",
            {"resumed": rate("vllm_sink_resumed_requests_total")},
        ),
        graph(
            "Host memory traffic",
            "suffix: blocks/s",
            "Few loads beside many parked blocks and computed prompt tokens point to too small a host pool.",
            {
                "parked": rate("vllm_sink_parked_blocks_total"),
                "loaded": rate("vllm_sink_resumed_blocks_total"),
            },
        ),
    ]


def speed() -> list[timeseries.Panel]:
    return [
        graph(
            "Throughput",
            "suffix: tokens/s",
            "Generated tokens.",
            {"{{model_name}}": rate("vllm:generation_tokens_total", by="model_name")},
        ),
        graph(
            "Time to first token", "s", "Queueing included.", quantiles("vllm:time_to_first_token_seconds")
        ),
        graph(
            "Time between tokens",
            "s",
            "A high p99 beside a steady p50 points to long prefills that stall other streams.",
            quantiles("vllm:inter_token_latency_seconds"),
        ),
    ]


def requests() -> list[timeseries.Panel]:
    return [
        graph(
            "Finished requests",
            "reqps",
            "By finish reason.",
            {"{{finished_reason}}": rate("vllm:request_success_total", by="finished_reason")},
        ),
        graph(
            "Refused requests",
            "reqps",
            "Requests that the policy answered with an error.",
            {"{{reason}}": rate("vllm_sink_refused_requests_total", by="reason")},
        ),
        graph(
            "Pin size", "short", "Pinned tokens of finished streams.", quantiles("vllm_sink_pin_size_tokens")
        ),
    ]


def label_variable(name: str, label: str, series: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(name).label(label).datasource(DATASOURCE)
    variable.query(f"label_values({series}, {name})").refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
    return variable.multi(True).include_all(True)


def build() -> str:
    board = (
        dashboard.Dashboard("vllm-sink")
        .uid("vllm-sink")
        .tags(["vllm"])
        .refresh("30s")
        .time("now-1h", "now")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        # Outside Kubernetes, series have no namespace, and only ".*" matches them.
        .with_variable(label_variable("namespace", "Namespace", "vllm_sink_policy_info").all_value(".*"))
        .with_variable(label_variable("job", "Job", 'vllm_sink_policy_info{namespace=~"$namespace"}'))
        .with_variable(label_variable("model_name", "Model", 'vllm_sink_policy_info{job=~"$job"}'))
    )
    rows = {
        "Eviction": [panel.span(6) for panel in eviction()],
        "Memory": memory(),
        "Reuse": reuse(),
        "Parked chats": [panel.span(12) for panel in parking()],
        "Speed": speed(),
        "Requests": [*requests(), settings()],
    }
    for row, (title, panels) in enumerate(rows.items(), start=1):
        board.with_row(dashboard.Row(title).id(10 * row))
        for panel_id, panel in enumerate(panels, start=10 * row + 1):
            board.with_panel(panel.id(panel_id))
    return JSONEncoder(sort_keys=True, indent=1).encode(board.build())


if __name__ == "__main__":
    print(build())
