# Prometheus rules for servers scraped as job="vllm-sink". The chart puts its release in that matcher's place.
groups:
  - name: vllm-sink
    rules:
      - alert: VllmSinkPreempting
        expr: |
          60 * sum by (namespace, job, model_name) (rate(vllm:num_preemptions_total{job="vllm-sink"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.model_name }} preempts {{ $value | printf "%.0f" }} streams a minute.'
          description: The KV pool is too small for the running streams. Add replicas, or lower --max-num-seqs or --kv-window.
          runbook: docs/alerts.md#vllmsinkpreempting

      - alert: VllmSinkReuseCollapsed
        # The hit rate is below half of what it was, it was worth having, and there is traffic.
        expr: |
          sum by (namespace, job, model_name) (rate(vllm:prefix_cache_hits_total{job="vllm-sink"}[15m]))
            / sum by (namespace, job, model_name) (rate(vllm:prefix_cache_queries_total{job="vllm-sink"}[15m]))
          < 0.5 * (
            sum by (namespace, job, model_name) (rate(vllm:prefix_cache_hits_total{job="vllm-sink"}[6h] offset 15m))
              / sum by (namespace, job, model_name) (rate(vllm:prefix_cache_queries_total{job="vllm-sink"}[6h] offset 15m))
            > 0.3
          )
          and sum by (namespace, job, model_name) (increase(vllm:request_success_total{job="vllm-sink"}[15m])) > 20
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.model_name }} finds only {{ $value | humanizePercentage }} of prompt tokens in its cache.'
          description: Chats compute their windows again. Check that X-Session-ID arrives and that the pool has room.
          runbook: docs/alerts.md#vllmsinkreusecollapsed

      - alert: VllmSinkPinsRefused
        expr: |
          sum by (namespace, job, model_name) (
            increase(vllm_sink_refused_requests_total{job="vllm-sink",reason="pin_ceiling"}[10m])
          ) > 2
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.model_name }} refuses requests whose pin is above the ceiling.'
          description: A system prompt or tool list has outgrown --kv-max-sink-tokens. Raise it, or shorten the prompt.
          runbook: docs/alerts.md#vllmsinkpinsrefused

      - alert: VllmSinkOverflowsRefused
        expr: |
          sum by (namespace, job, model_name) (
            increase(vllm_sink_refused_requests_total{job="vllm-sink",reason="overflow"}[10m])
          ) > 2
          and sum by (namespace, job, model_name) (
            increase(vllm_sink_refused_requests_total{job="vllm-sink",reason="overflow"}[10m])
          ) > 0.01 * sum by (namespace, job, model_name) (increase(vllm:request_success_total{job="vllm-sink"}[10m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.model_name }} refuses requests whose input does not fit its view.'
          description: New input is larger than the window. Raise --kv-window, send less at once, or set --kv-overflow clip.
          runbook: docs/alerts.md#vllmsinkoverflowsrefused

      - alert: VllmSinkPolicyInactive
        expr: |
          count by (namespace, job, instance, model_name) (vllm:num_requests_running{job="vllm-sink"})
          unless count by (namespace, job, instance, model_name) (vllm_sink_policy_info{job="vllm-sink"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.instance }} serves {{ $labels.model_name }} without the sink policy.'
          description: Long chats fail there with a length error. Check its image and its --kv-policy.
          runbook: docs/alerts.md#vllmsinkpolicyinactive
