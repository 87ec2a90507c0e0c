{{- $serve := eq .Values.ray.mode "serve" }}
{{- if not $serve }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "sink.name" . }}
  labels: {{- include "sink.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "sink.selector" (list . (ternary "router" "server" .Values.sessionRouter.enabled)) | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.port }}, targetPort: http}
{{- end }}
---
# Lists the replicas one by one, for Prometheus and the session router.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-replicas
  labels:
    {{- include "sink.labels" . | nindent 4 }}
    app.kubernetes.io/component: server
spec:
  clusterIP: None
  selector: {{- include "sink.selector" (list . "server") | nindent 4 }}
  ports:
    - name: metrics
      port: {{ ternary 8080 (int .Values.port) $serve }}
      targetPort: {{ ternary "metrics" "http" $serve }}
