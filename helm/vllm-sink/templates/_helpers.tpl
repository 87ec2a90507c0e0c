{{/* Every object is named after the release. */}}
{{- define "sink.name" -}}
{{ .Release.Name | quote }}
{{- end }}

{{- define "sink.releaseLabels" -}}
app.kubernetes.io/name: vllm-sink
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "sink.selector" -}}
{{ include "sink.releaseLabels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "sink.labels" -}}
{{ include "sink.releaseLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | quote }}
{{- end }}

{{/* Takes (list $ labels): the user's labels, under the chart's own. */}}
{{- define "sink.labelsWith" -}}
{{ merge (include "sink.labels" (first .) | fromYaml) (last .) | toYaml }}
{{- end }}

{{/* The matchers that pick this release's series; the ServiceMonitor sets `job`. */}}
{{- define "sink.series" -}}
job={{ .Release.Name | quote }},namespace={{ .Release.Namespace | quote }}
{{- end }}

{{/* A user's value as an argument or variable. Kubernetes would expand $(NAME); toString would write 1e+06. */}}
{{- define "sink.text" -}}
{{ ternary . (toJson .) (kindIs "string" .) | replace "$" "$$" | toJson }}
{{- end }}

{{/* How long a stopping pod still gets requests. The session router follows DNS, which caches for 30 s. */}}
{{- define "sink.deregisterSeconds" -}}
{{ ternary 40 10 .Values.sessionRouter.enabled }}
{{- end }}

{{- define "sink.graceSeconds" -}}
{{ add (include "sink.deregisterSeconds" .) .Values.drainSeconds 30 }}
{{- end }}

{{- define "sink.minReplicas" -}}
{{ ternary .Values.autoscaling.minReplicas .Values.replicas .Values.autoscaling.enabled | int }}
{{- end }}

{{- define "sink.maxReplicas" -}}
{{ ternary .Values.autoscaling.maxReplicas .Values.replicas .Values.autoscaling.enabled | int }}
{{- end }}

{{/* Not empty where the cache's claim can be mounted on one node only. */}}
{{- define "sink.cacheOnOneNode" -}}
{{ if and (or .Values.cache.createClaim .Values.cache.existingClaim) (eq .Values.cache.accessMode "ReadWriteOnce") }}true{{ end }}
{{- end }}
