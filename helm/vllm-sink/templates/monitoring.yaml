{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "sink.name" . }}
  labels: {{- include "sink.labelsWith" (list . .Values.serviceMonitor.labels) | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/instance
  selector:
    matchLabels: {{- include "sink.selector" (list . "server") | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if eq .Values.ray.mode "serve" }}
      # Undo Ray's renaming, so that the dashboard and the alerts apply.
      metricRelabelings:
        - {action: replace, sourceLabels: [__name__], targetLabel: __name__, regex: "ray_(vllm_sink_.+)", replacement: "$1"}
        - {action: replace, sourceLabels: [__name__], targetLabel: __name__, regex: "ray_vllm_(.+)", replacement: "vllm:$1"}
      {{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "sink.name" . }}
  labels: {{- include "sink.labelsWith" (list . .Values.prometheusRule.labels) | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | replace `job="vllm-sink"` (include "sink.series" .) | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{- include "sink.labelsWith" (list . .Values.dashboard.labels) | nindent 4 }}
data:
  vllm-sink.json: {{ .Files.Get "files/dashboard.json" | fromJson | toRawJson | toJson }}
{{- end }}
