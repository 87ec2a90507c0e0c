{{- if eq .Values.ray.mode "multiNode" }}
{{- $workers := sub .Values.ray.nodes 1 }}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ include "sink.name" . }}
  labels: {{- include "sink.labels" . | nindent 4 }}
spec:
  # Otherwise `helm upgrade` would leave the old pods running.
  upgradeStrategy: {type: Recreate}
  {{- include "sink.rayCluster" (list . "server-head" "ray-worker" $workers $workers) | nindent 2 }}
{{- end }}
