{{/* The variables that are given as text, the user's over the chart's. */}}
{{- define "sink.plainEnv" -}}
{{- $compiled := get .Values.env "VLLM_CACHE_ROOT" | default "/cache/vllm" }}
{{- $env := dict "HOME" "/tmp" "HF_HOME" "/cache/huggingface" "VLLM_CACHE_ROOT" $compiled "VLLM_NO_USAGE_STATS" "1" }}
{{- $_ := set $env "TRITON_CACHE_DIR" (print $compiled "/triton") }}
{{- $_ := set $env "FLASHINFER_WORKSPACE_BASE" (print $compiled "/flashinfer") }}
{{- $_ := set $env "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR" (print $compiled "/flash-attention") }}
{{- if .Values.cpuMode }}
{{- $_ := set $env "VLLM_SINK_CPU" "1" }}
{{- end }}
{{- if ne .Values.ray.mode "none" }}
{{- $env = merge $env (dict "RAY_USAGE_STATS_ENABLED" "0" "RAY_AUTH_SKIP_METRICS" "1") }}
{{- end }}
{{- if eq .Values.ray.mode "serve" }}
{{- $_ := set $env "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S" .Values.drainSeconds }}
{{- $_ := set $env "RAY_SERVE_SESSION_ID_HEADER_KEY" (lower .Values.sessionHeader) }}
{{- end }}
{{- range $name, $value := mergeOverwrite $env .Values.env }}
- {name: {{ toJson $name }}, value: {{ include "sink.text" $value }}}
{{- end }}
{{- end }}

{{- define "sink.env" -}}
{{- include "sink.plainEnv" . }}
{{- range $name, $secret := dict "HF_TOKEN" .Values.hfTokenSecret "VLLM_API_KEY" .Values.apiKeySecret "KV_SESSION_STORE" .Values.sessionStoreSecret }}
{{- if $secret.name }}
- {name: {{ $name }}, valueFrom: {secretKeyRef: {{ toJson $secret }}}}
{{- end }}
{{- end }}
{{- end }}
