{{- if .Values.networkPolicy.enabled }}
{{- $serve := eq .Values.ray.mode "serve" }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "sink.name" . }}
  labels: {{- include "sink.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "sink.memberLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Ray, NCCL and vLLM's workers talk on ports of their own choosing.
    - from:
        - podSelector:
            matchLabels: {{- include "sink.memberLabels" . | nindent 14 }}
    - from: {{ .Values.networkPolicy.from | default (list (dict "podSelector" dict)) | toJson }}
      ports:
        - port: {{ int .Values.port }}
        {{- if $serve }}
        - port: 8080
        {{- end }}
    {{- if $serve }}
    # KubeRay deploys the application through Ray's dashboard, and checks the head's proxy.
    - from: [{{ toJson .Values.networkPolicy.rayOperator }}]
      ports: [{port: 8265}, {port: {{ int .Values.port }}}]
    {{- end }}
{{- end }}
