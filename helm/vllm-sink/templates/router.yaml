{{- if .Values.sessionRouter.enabled }}
{{- $byPrefix := not (empty (include "sink.routesByPrefix" .)) }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "sink.labels" . | nindent 4 }}
data:
  Caddyfile: {{ include "sink.caddyfile" . | toJson }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- include "sink.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.sessionRouter.replicas | default (ternary 1 2 $byPrefix) | int }}
  selector:
    matchLabels: {{- include "sink.selector" (list . "router") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "sink.podLabels" (list . "router") | nindent 8 }}
      annotations:
        checksum/config: {{ include "sink.caddyfile" . | sha256sum | quote }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: {{ $byPrefix }}
      terminationGracePeriodSeconds: {{ include "sink.graceSeconds" . }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      {{- include "sink.givenFields" (pick .Values.sessionRouter "nodeSelector" "tolerations" "affinity") | indent 6 }}
      {{- if $byPrefix }}
      serviceAccountName: {{ .Release.Name }}-router
      initContainers:
        - {{- include "sink.prefixRouter" . | nindent 10 }}
      {{- end }}
      containers:
        - name: caddy
          image: {{ toJson .Values.sessionRouter.image }}
          command: [caddy, run, --config, /etc/caddy/Caddyfile]
          env:
            - {name: XDG_CONFIG_HOME, value: /tmp}
            - {name: XDG_DATA_HOME, value: /tmp}
          # The image's binary carries this capability, and cannot be executed without it.
          securityContext: {{ merge (dict "capabilities" (dict "add" (list "NET_BIND_SERVICE"))) .Values.securityContext | toJson }}
          resources: {{ toJson .Values.sessionRouter.resources }}
          ports:
            - {name: http, containerPort: {{ int .Values.port }}}
          lifecycle:
            preStop:
              sleep: {seconds: 10}
          readinessProbe:
            httpGet: {path: /router-health, port: http}
          volumeMounts:
            - {name: config, mountPath: /etc/caddy}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: {{ .Release.Name }}-router}}
        - {name: tmp, emptyDir: {}}
{{- end }}
