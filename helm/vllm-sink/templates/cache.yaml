{{- if .Values.cache.createClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "sink.name" . }}
  labels: {{- include "sink.labels" . | nindent 4 }}
spec:
  accessModes: [{{ .Values.cache.accessMode }}]
  {{- with .Values.cache.storageClassName }}
  storageClassName: {{ toJson . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.cache.size }}}
{{- end }}
