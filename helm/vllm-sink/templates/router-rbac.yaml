{{- /* vllm-router finds the replicas by watching pods. */}}
{{- if include "sink.routesByPrefix" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "sink.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "sink.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "sink.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}-router}
subjects:
  - {kind: ServiceAccount, name: {{ .Release.Name }}-router, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
