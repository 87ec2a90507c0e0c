{{- if .Values.podDisruptionBudget.enabled }}
{{- range compact (list "server" (ternary "router" "" .Values.sessionRouter.enabled)) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ . }}
  labels: {{- include "sink.labels" $ | nindent 4 }}
spec:
  {{- $unavailable := $.Values.podDisruptionBudget.maxUnavailable }}
  {{- if eq $.Values.ray.mode "none" }}
  maxUnavailable: {{ toJson $unavailable }}
  {{- else }}
  {{- /* maxUnavailable needs an owner with a scale subresource, and would block every drain. */}}
  {{- $replicas := include "sink.minReplicas" $ }}
  minAvailable: {{ sub $replicas (include "sink.count" (list $unavailable $replicas)) | max 0 }}
  {{- end }}
  {{- /* Of a Serve replica's pods, only the first becomes ready. */}}
  unhealthyPodEvictionPolicy: {{ ternary "IfHealthyBudget" "AlwaysAllow" (and (eq $.Values.ray.mode "serve") (gt (int $.Values.ray.nodes) 1)) }}
  selector:
    matchLabels: {{- include "sink.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
