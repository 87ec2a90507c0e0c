{{- if eq .Values.ray.mode "serve" }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ include "sink.name" . }}
  labels: {{- include "sink.labels" . | nindent 4 }}
spec:
  # After an upgrade, the old cluster finishes its streams.
  rayClusterDeletionDelaySeconds: {{ int .Values.drainSeconds }}
  serveService:
    metadata:
      name: {{ include "sink.name" . }}
      annotations: {{ toJson .Values.service.annotations }}
    spec:
      type: {{ .Values.service.type }}
  serveConfigV2: |
    {{- include "sink.serveConfig" . | nindent 4 }}
  rayClusterConfig:
    enableInTreeAutoscaling: true
    autoscalerOptions:
      securityContext: {{ omit .Values.securityContext "readOnlyRootFilesystem" | toJson }}
    {{- /* KubeRay ignores an upgrade of these bounds, so they are wide and Ray Serve's own apply. */}}
    {{- include "sink.rayCluster" (list . "serve-head" "serve-worker" 0 10000) | nindent 4 }}
{{- end }}
