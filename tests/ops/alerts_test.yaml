# For `promtool test rules`. Each test has a series that must fire and neighbours that must not.
rule_files: [../../deploy/prometheus/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: steady preemption fires; a burst and another job do not
    interval: 1m
    input_series:
      - {series: 'vllm:num_preemptions_total{job="vllm-sink",model_name="steady",engine="0"}', values: 0+2x30}
      - {series: 'vllm:num_preemptions_total{job="vllm-sink",model_name="steady",engine="1"}', values: 0+1x30}
      - {series: 'vllm:num_preemptions_total{job="vllm-sink",model_name="burst"}', values: 0x17 500x12}
      - {series: 'vllm:num_preemptions_total{job="other",model_name="steady"}', values: 0+9x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: VllmSinkPreempting}
      - eval_time: 20m
        alertname: VllmSinkPreempting
        exp_alerts:
          - exp_labels: {severity: warning, job: vllm-sink, model_name: steady}
            exp_annotations:
              summary: steady preempts 3 streams a minute.
              description: The KV pool is too small for the running streams. Add replicas, or lower --max-num-seqs or --kv-window.
              runbook: docs/alerts.md#vllmsinkpreempting

  - name: a fall from 90% to 10% fires; steady reuse, little reuse and little traffic do not
    interval: 1m
    input_series:
      - {series: 'vllm:prefix_cache_hits_total{job="vllm-sink",model_name="fell"}', values: 0+90x119 10800+10x60}
      - {series: 'vllm:prefix_cache_queries_total{job="vllm-sink",model_name="fell"}', values: 0+100x180}
      - {series: 'vllm:request_success_total{job="vllm-sink",model_name="fell"}', values: 0+10x180}
      - {series: 'vllm:prefix_cache_hits_total{job="vllm-sink",model_name="steady"}', values: 0+90x180}
      - {series: 'vllm:prefix_cache_queries_total{job="vllm-sink",model_name="steady"}', values: 0+100x180}
      - {series: 'vllm:request_success_total{job="vllm-sink",model_name="steady"}', values: 0+10x180}
      - {series: 'vllm:prefix_cache_hits_total{job="vllm-sink",model_name="cold"}', values: 0+10x119 1200x60}
      - {series: 'vllm:prefix_cache_queries_total{job="vllm-sink",model_name="cold"}', values: 0+100x180}
      - {series: 'vllm:request_success_total{job="vllm-sink",model_name="cold"}', values: 0+10x180}
      - {series: 'vllm:prefix_cache_hits_total{job="vllm-sink",model_name="quiet"}', values: 0+90x119 10800+10x60}
      - {series: 'vllm:prefix_cache_queries_total{job="vllm-sink",model_name="quiet"}', values: 0+100x180}
      - {series: 'vllm:request_success_total{job="vllm-sink",model_name="quiet"}', values: 0+1x180}
    alert_rule_test:
      - {eval_time: 120m, alertname: VllmSinkReuseCollapsed}
      - eval_time: 160m
        alertname: VllmSinkReuseCollapsed
        exp_alerts:
          - exp_labels: {severity: warning, job: vllm-sink, model_name: fell}
            exp_annotations:
              summary: fell finds only 10% of prompt tokens in its cache.
              description: Chats compute their windows again. Check that X-Session-ID arrives and that the pool has room.
              runbook: docs/alerts.md#vllmsinkreusecollapsed

  - name: repeated refusals of pins fire; one refusal and other reasons do not
    interval: 1m
    input_series:
      - {series: 'vllm_sink_refused_requests_total{job="vllm-sink",model_name="many",reason="pin_ceiling"}', values: 0+1x30}
      - {series: 'vllm_sink_refused_requests_total{job="vllm-sink",model_name="once",reason="pin_ceiling"}', values: 0x12 1x17}
      - {series: 'vllm_sink_refused_requests_total{job="vllm-sink",model_name="once",reason="overflow"}', values: 0+9x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: VllmSinkPinsRefused
        exp_alerts:
          - exp_labels: {severity: warning, job: vllm-sink, model_name: many}
            exp_annotations:
              summary: many refuses requests whose pin is above the ceiling.
              description: A system prompt or tool list has outgrown --kv-max-sink-tokens. Raise it, or shorten the prompt.
              runbook: docs/alerts.md#vllmsinkpinsrefused

  - name: repeated overflows fire; a small share of the traffic, one overflow and other reasons do not
    interval: 1m
    input_series:
      - {series: 'vllm_sink_refused_requests_total{job="vllm-sink",model_name="many",reason="overflow"}', values: 0+1x30}
      - {series: 'vllm:request_success_total{job="vllm-sink",model_name="many"}', values: 0+50x30}
      - {series: 'vllm_sink_refused_requests_total{job="vllm-sink",model_name="busy",reason="overflow"}', values: 0+1x30}
      - {series: 'vllm:request_success_total{job="vllm-sink",model_name="busy"}', values: 0+200x30}
      - {series: 'vllm_sink_refused_requests_total{job="vllm-sink",model_name="once",reason="overflow"}', values: 0x12 1x17}
      - {series: 'vllm_sink_refused_requests_total{job="vllm-sink",model_name="once",reason="pin_ceiling"}', values: 0+9x30}
      - {series: 'vllm:request_success_total{job="vllm-sink",model_name="once"}', values: 0x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: VllmSinkOverflowsRefused
        exp_alerts:
          - exp_labels: {severity: warning, job: vllm-sink, model_name: many}
            exp_annotations:
              summary: many refuses requests whose input does not fit its view.
              description: New input is larger than the window. Raise --kv-window, send less at once, or set --kv-overflow clip.
              runbook: docs/alerts.md#vllmsinkoverflowsrefused

  - name: a replica without the policy fires; one with it and another job do not
    interval: 1m
    input_series:
      - {series: 'vllm:num_requests_running{job="vllm-sink",instance="a",model_name="m"}', values: 0x10}
      - {series: 'vllm_sink_policy_info{job="vllm-sink",instance="a",model_name="m",window="64"}', values: 1x10}
      - {series: 'vllm:num_requests_running{job="vllm-sink",instance="b",model_name="m"}', values: 0x10}
      - {series: 'vllm:num_requests_running{job="other",instance="c",model_name="m"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 4m, alertname: VllmSinkPolicyInactive}
      - eval_time: 6m
        alertname: VllmSinkPolicyInactive
        exp_alerts:
          - exp_labels: {severity: critical, job: vllm-sink, instance: b, model_name: m}
            exp_annotations:
              summary: b serves m without the sink policy.
              description: Long chats fail there with a length error. Check its image and its --kv-policy.
              runbook: docs/alerts.md#vllmsinkpolicyinactive
