{{- if .Values.podDisruptionBudget.enabled }}
{{- range compact (list "server" (ternary "router" "" .Values.sessionRouter.enabled)) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ . }}
  labels: {{- include "sink.labels" $ | nindent 4 }}
spec:
  maxUnavailable: {{ toJson $.Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "sink.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
