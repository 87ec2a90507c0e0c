{{- if eq .Values.ray.mode "none" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "sink.name" . }}
  labels: {{- include "sink.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds (include "sink.graceSeconds" .) 600 }}
  {{- if or (include "sink.cacheOnOneNode" .) (eq .Values.strategy.type "Recreate") }}
  strategy: {type: Recreate}
  {{- else }}
  strategy: {{ toJson .Values.strategy }}
  {{- end }}
  selector:
    matchLabels: {{- include "sink.selector" (list . "server") | nindent 6 }}
  template: {{- include "sink.pod" (list . "server") | nindent 4 }}
{{- end }}
