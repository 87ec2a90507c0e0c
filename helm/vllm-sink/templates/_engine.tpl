{{/* The policy's settings that are set, by their names in additional_config. */}}
{{- define "sink.policy" -}}
name: sink
{{- range $key, $value := .Values.policy }}
{{- if not (kindIs "invalid" $value) }}
{{ snakecase $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* The arguments after `vllm serve`. */}}
{{- define "sink.serveArgs" -}}
{{- $args := list .Values.model (printf "--port=%d" (int .Values.port)) "--kv-policy=sink" }}
{{- range $key, $value := omit (include "sink.policy" . | fromYaml) "name" }}
{{- $flag := printf "--kv-%s" (replace "_" "-" $key) }}
{{- if not (kindIs "slice" $value) }}
{{- $args = concat $args (list $flag $value) }}
{{- else if $value }}
{{- $args = concat $args (list $flag) $value }}
{{- end }}
{{- end }}
{{- with .Values.servedModelName }}
{{- $args = append $args (printf "--served-model-name=%s" .) }}
{{- end }}
{{- with .Values.maxModelLen }}
{{- $args = append $args (printf "--max-model-len=%d" (int .)) }}
{{- end }}
{{- with .Values.kvOffloadingSize }}
{{- $args = append $args (printf "--kv-offloading-size=%s" (toJson .)) }}
{{- end }}
{{- with .Values.sessionDays }}
{{- $args = append $args (printf "--kv-session-days=%s" (toJson .)) }}
{{- end }}
{{- if include "sink.routesByPrefix" . }}
{{- /* vllm-router asks the replicas' /render routes for a request's tokens. */}}
{{- $args = append $args "--enable-scale-out" }}
{{- end }}
{{- $args = append $args (printf "--tensor-parallel-size=%d" (int .Values.gpus)) }}
{{- if eq .Values.ray.mode "multiNode" }}
{{- $args = concat $args (list "--distributed-executor-backend=ray" (printf "--pipeline-parallel-size=%d" (int .Values.ray.nodes))) }}
{{- end }}
{{- $args = append $args (printf "--shutdown-timeout=%d" (int .Values.drainSeconds)) }}
{{- range concat $args .Values.extraArgs }}
- {{ include "sink.text" . }}
{{- end }}
{{- end }}

{{/* strategy's maxSurge, as the percentage of its replicas that Ray Serve rounds up. */}}
{{- define "sink.surgePercent" -}}
{{- $replicas := include "sink.maxReplicas" . | max 1 }}
{{- $strategy := .Values.strategy | default dict }}
{{- $surge := include "sink.count" (list (dig "maxSurge" 1 ($strategy.rollingUpdate | default dict)) $replicas) | int }}
{{- if or (eq $strategy.type "Recreate") (eq $surge 0) }}0
{{- else }}{{ div (mul 100 $surge) $replicas | max 1 | min 100 }}
{{- end }}
{{- end }}

{{/* The same engine as an application of Ray Serve LLM. */}}
{{- define "sink.serveConfig" -}}
{{- $engine := dict "tensor_parallel_size" .Values.gpus "pipeline_parallel_size" .Values.ray.nodes }}
{{- $_ := set $engine "additional_config" (dict "kv_policy" (include "sink.policy" . | fromYaml)) }}
{{- with .Values.maxModelLen }}
{{- $_ := set $engine "max_model_len" . }}
{{- end }}
{{- with .Values.kvOffloadingSize }}
{{- $_ := set $engine "kv_offloading_size" . }}
{{- end -}}
http_options:
  host: 0.0.0.0
  port: {{ int .Values.port }}
applications:
  - name: vllm-sink
    route_prefix: /
    import_path: ray.serve.llm:build_openai_app
    args:
      ingress_deployment_config:
        graceful_shutdown_timeout_s: {{ int .Values.drainSeconds }}
        autoscaling_config:
          min_replicas: {{ int .Values.ray.ingressReplicas }}
          max_replicas: {{ int .Values.ray.ingressReplicas }}
      llm_configs:
        - model_loading_config:
            model_id: {{ .Values.servedModelName | default .Values.model | toJson }}
            model_source: {{ toJson .Values.model }}
          {{- if .Values.cpuMode }}
          accelerator_config: {kind: cpu}
          {{- end }}
          log_engine_metrics: true
          engine_kwargs: {{ mergeOverwrite $engine .Values.ray.engineArgs | toJson }}
          deployment_config:
            max_surge_percent: {{ include "sink.surgePercent" . }}
            graceful_shutdown_timeout_s: {{ int .Values.drainSeconds }}
            autoscaling_config:
              min_replicas: {{ include "sink.minReplicas" . }}
              max_replicas: {{ include "sink.maxReplicas" . }}
              target_ongoing_requests: {{ int .Values.autoscaling.targetRunning }}
            request_router_config:
              request_router_class: ray.serve.experimental.consistent_hash_router.ConsistentHashRouter
{{- end }}
