{{- if .Values.cache.createClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "sink.name" . }}
  labels: {{- include "sink.labels" . | nindent 4 }}
  {{- if .Values.cache.keep }}
  annotations: {helm.sh/resource-policy: keep}
  {{- end }}
spec:
  accessModes: [{{ .Values.cache.accessMode }}]
  {{- with .Values.cache.storageClassName }}
  storageClassName: {{ toJson . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.cache.size }}}
{{- end }}
