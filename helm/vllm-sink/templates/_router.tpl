{{- define "sink.routesByPrefix" -}}
{{ if and .Values.sessionRouter.enabled .Values.sessionRouter.byPrefix }}true{{ end }}
{{- end }}

{{- define "sink.prefixRouterPort" -}}
30000
{{- end }}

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
	{{- if include "sink.routesByPrefix" . }}
	reverse_proxy /router-health 127.0.0.1:{{ include "sink.prefixRouterPort" . }} {
		rewrite /readiness
	}
	# Only prompts go to vllm-router: it lacks some of the API, and its own routes need no key.
	@anonymous {
		method POST
		path /v1/chat/completions /v1/completions /v1/messages /v1/responses
		not header {{ .Values.sessionHeader }} *
	}
	reverse_proxy @anonymous 127.0.0.1:{{ include "sink.prefixRouterPort" . }}
	{{- else }}
	respond /router-health 200
	{{- end }}
	reverse_proxy {
		dynamic a {{ .Release.Name }}-replicas.{{ .Release.Namespace }}.svc {{ int .Values.port }} {
			refresh 2s
		}
		# Rendezvous hashing of addresses: all routers agree, and a new or lost replica moves only its share.
		lb_policy header {{ .Values.sessionHeader }} {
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

{{/* A sidecar, so that it outlasts Caddy's open streams. */}}
{{- define "sink.prefixRouter" -}}
name: vllm-router
restartPolicy: Always
image: {{ include "sink.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command: [vllm-router]
args:
  - --host=127.0.0.1
  - --port={{ include "sink.prefixRouterPort" . }}
  - --policy=cache_aware
  - --service-discovery
  - --service-discovery-namespace={{ .Release.Namespace }}
  - --service-discovery-port={{ int .Values.port }}
  - --selector
  {{- range $label, $value := include "sink.selector" (list . "server") | fromYaml }}
  - {{ $label }}={{ $value }}
  {{- end }}
  # New chats follow their shared system prompt until one replica has this many more requests than another.
  - --balance-abs-threshold=16
  # A replica that first sees a long chat needs more than the default second to tokenise it.
  - --prefix-preparation-timeout-ms=10000
  # The default ends a stream after half an hour.
  - --request-timeout-secs=31536000
  - --health-check-interval-secs=5
  - --worker-startup-check-interval=1
  {{- range .Values.sessionRouter.prefixArgs }}
  - {{ include "sink.text" . }}
  {{- end }}
env:
  - {name: HOME, value: /tmp}
securityContext: {{ toJson .Values.securityContext }}
resources: {{ toJson .Values.sessionRouter.resources }}
volumeMounts:
  - {name: tmp, mountPath: /tmp}
{{- end }}
