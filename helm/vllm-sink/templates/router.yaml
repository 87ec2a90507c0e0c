{{- define "sink.caddyfile" -}}
{
	admin off
	auto_https off
	persist_config off
	servers {
		# Otherwise a stream that starts at once can close the request under the proxy, which then cuts it off.
		enable_full_duplex
	}
}

:{{ int .Values.port }} {
	respond /router-health 200
	reverse_proxy {
		dynamic a {{ .Release.Name }}-replicas.{{ .Release.Namespace }}.svc {{ int .Values.port }} {
			refresh 2s
		}
		# Rendezvous hashing of addresses: all routers agree, and a new or lost replica moves only its share.
		lb_policy header X-Session-ID {
			fallback least_conn
		}
		lb_try_duration 10s
		fail_duration 10s
		transport http {
			# Below the 5 s after which vLLM closes an idle connection.
			keepalive 4s
		}
	}
}
{{ end }}

{{- if .Values.sessionRouter.enabled }}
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
  replicas: {{ int .Values.sessionRouter.replicas }}
  selector:
    matchLabels: {{- include "sink.selector" (list . "router") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "sink.selector" (list . "router") | nindent 8 }}
      annotations:
        checksum/config: {{ include "sink.caddyfile" . | sha256sum | quote }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ include "sink.graceSeconds" . }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext: {{ toJson .Values.podSecurityContext }}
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
