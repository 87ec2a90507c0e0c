{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "sink.name" $ }}
  labels: {{- include "sink.labels" $ | nindent 4 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ toJson . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ toJson .host }}], secretName: {{ toJson .tlsSecret }}}
  {{- end }}
  rules:
    - host: {{ toJson .host }}
      http:
        paths:
          {{- range .paths }}
          - path: {{ toJson . }}
            pathType: Prefix
            backend:
              service: {name: {{ include "sink.name" $ }}, port: {number: {{ int $.Values.port }}}}
          {{- end }}
{{- end }}
{{- end }}
