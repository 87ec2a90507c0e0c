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

{{/* What all pods of a release share, KubeRay's head included. */}}
{{- define "sink.memberLabels" -}}
app.kubernetes.io/part-of: vllm-sink
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "sink.podLabels" -}}
{{ merge (include "sink.selector" . | fromYaml) (include "sink.memberLabels" (first .) | fromYaml) | toYaml }}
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

{{/* Takes a dict, and writes its entries that are not empty. */}}
{{- define "sink.givenFields" -}}
{{- range $name, $value := . }}
{{- if $value }}
{{ $name }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list value total): a count, or a percentage of the total rounded up, as Kubernetes reads it. */}}
{{- define "sink.count" -}}
{{- $value := toString (first .) }}
{{- ternary (div (add (mul (trimSuffix "%" $value) (last .)) 99) 100) (int $value) (hasSuffix "%" $value) }}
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

{{/* Not empty where the values show that vLLM checks an API key. */}}
{{- define "sink.checksKey" -}}
{{- $key := or .Values.apiKeySecret.name (get .Values.env "VLLM_API_KEY") (include "sink.flagValue" (list . "api-key" "")) }}
{{- if and $key (ne .Values.ray.mode "serve") }}true{{ end }}
{{- end }}

{{/* Not empty where the cache's claim can be mounted on one node only. */}}
{{- define "sink.cacheOnOneNode" -}}
{{ if and (or .Values.cache.createClaim .Values.cache.existingClaim) (eq .Values.cache.accessMode "ReadWriteOnce") }}true{{ end }}
{{- end }}
