{{- with .Values.httpRoute }}
{{- if .enabled }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ include "sink.name" $ }}
  labels: {{- include "sink.labels" $ | nindent 4 }}
  annotations: {{ toJson .annotations }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        {{- range .paths }}
        - path: {type: PathPrefix, value: {{ toJson . }}}
        {{- end }}
      {{- with .timeout }}
      timeouts: {request: {{ toJson . }}}
      {{- end }}
      backendRefs:
        - {name: {{ include "sink.name" $ }}, port: {{ int $.Values.port }}}
{{- end }}
{{- end }}
