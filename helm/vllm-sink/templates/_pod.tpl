{{/*
The one pod template. Takes (list $ role), where role is one of
  server        `vllm serve`, in a Deployment
  server-head   Ray's head and `vllm serve`, in a RayCluster
  ray-worker    lends its GPUs to a server-head
  serve-head    Ray's head in a RayService; holds no model
  serve-worker  holds Ray Serve's replicas
*/}}
{{- define "sink.pod" -}}
{{- $ := first . }}
{{- $role := last . }}
{{- $values := $.Values }}
{{- $runsServer := hasPrefix "server" $role }}
{{- $holdsModel := ne $role "serve-head" }}
{{- $component := get (dict "ray-worker" "worker" "serve-head" "head") $role | default "server" }}
{{- $annotations := deepCopy $values.podAnnotations }}
{{- if eq $role "server-head" }}
{{- $_ := set $annotations "ray.io/overwrite-container-cmd" "true" }}
{{- end -}}
metadata:
  labels: {{- merge (include "sink.selector" (list $ $component) | fromYaml) $values.podLabels | toYaml | nindent 4 }}
  annotations: {{ toJson $annotations }}
spec:
  # A Service named vllm would set VLLM_PORT to a URL, which vLLM rejects.
  enableServiceLinks: false
  # Only Ray's autoscaler, beside the serve-head, talks to Kubernetes.
  automountServiceAccountToken: {{ not $holdsModel }}
  terminationGracePeriodSeconds: {{ include "sink.graceSeconds" $ }}
  securityContext: {{ toJson $values.podSecurityContext }}
  {{- $fields := pick $values "imagePullSecrets" "priorityClassName" }}
  {{- if $holdsModel }}
  {{- $fields = merge $fields (pick $values "serviceAccountName" "runtimeClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints") }}
  {{- end }}
  {{- range $name, $value := $fields }}
  {{- if $value }}
  {{ $name }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  containers:
    - name: vllm
      image: {{ include "sink.image" $ | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      securityContext: {{ toJson $values.securityContext }}
      resources: {{ ternary (include "sink.modelResources" $) (toJson $values.ray.headResources) $holdsModel }}
      env: {{- include "sink.env" $ | nindent 8 }}
      envFrom: {{ toJson $values.envFrom }}
      {{- if $runsServer }}
      {{- include "sink.serverProcess" $ | nindent 6 }}
      {{- else }}
      {{- include "sink.rayProcess" (list $ $role) | nindent 6 }}
      {{- end }}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: shm, mountPath: /dev/shm}
        - {name: tmp, mountPath: /tmp}
        {{- range $values.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - name: cache
      {{- if or $values.cache.existingClaim $values.cache.createClaim }}
      persistentVolumeClaim:
        claimName: {{ $values.cache.existingClaim | default $.Release.Name | quote }}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ $values.shmSize }}}
    - name: tmp
      emptyDir: {}
    {{- range $values.extraVolumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{- define "sink.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{- define "sink.modelResources" -}}
{{- $gpus := ternary dict (dict "limits" (dict "nvidia.com/gpu" .Values.gpus)) .Values.cpuMode }}
{{- merge $gpus .Values.resources | toJson }}
{{- end }}

{{- define "sink.env" -}}
{{- $env := dict "HOME" "/tmp" "HF_HOME" "/cache/huggingface" "VLLM_CACHE_ROOT" "/cache/vllm" "VLLM_NO_USAGE_STATS" "1" }}
{{- if .Values.cpuMode }}
{{- $_ := set $env "VLLM_SINK_CPU" "1" }}
{{- end }}
{{- if ne .Values.ray.mode "none" }}
{{- $env = merge $env (dict "RAY_USAGE_STATS_ENABLED" "0" "RAY_AUTH_SKIP_METRICS" "1") }}
{{- end }}
{{- range $name, $value := mergeOverwrite $env .Values.env }}
- {name: {{ toJson $name }}, value: {{ include "sink.text" $value }}}
{{- end }}
{{- range $name, $secret := dict "HF_TOKEN" .Values.hfTokenSecret "VLLM_API_KEY" .Values.apiKeySecret "KV_SESSION_STORE" .Values.sessionStoreSecret }}
{{- if $secret.name }}
- {name: {{ $name }}, valueFrom: {secretKeyRef: {{ toJson $secret }}}}
{{- end }}
{{- end }}
{{- end }}

{{- define "sink.serverProcess" -}}
{{- if eq .Values.ray.mode "multiNode" -}}
# The arguments reach vLLM as "$@", so the shell never reads them; after exec, vLLM gets the SIGTERM.
command:
  - bash
  - -c
  - >-
    ray start --head --port=6379 --include-dashboard=false --num-gpus={{ int .Values.gpus }}
    --object-store-memory={{ include "sink.objectStoreBytes" . }} && exec vllm serve "$@"
  - bash
{{- else -}}
command: [vllm, serve]
{{- end }}
args: {{- include "sink.serveArgs" . | nindent 2 }}
ports:
  - {name: http, containerPort: {{ int .Values.port }}}
  {{- if eq .Values.ray.mode "multiNode" }}
  - {name: gcs-server, containerPort: 6379}
  {{- end }}
lifecycle:
  preStop:
    sleep: {seconds: {{ include "sink.deregisterSeconds" . }}}
{{- $health := dict "path" "/health" "port" "http" }}
{{ include "sink.probes" (list .Values.startupSeconds $health $health) }}
{{- end }}

{{/* KubeRay writes the command. Its own probes call wget, which the image need not have. */}}
{{- define "sink.rayProcess" -}}
{{- $ := first . }}
{{- $role := last . }}
{{- $alive := dict "path" "/api/healthz" "port" 52365 }}
{{- $ready := ternary (dict "path" "/-/healthz" "port" "serve") $alive (eq $role "serve-worker") -}}
ports:
  - {name: metrics, containerPort: 8080}
  {{- if ne $role "ray-worker" }}
  - {name: serve, containerPort: {{ int $.Values.port }}}
  {{- end }}
  {{- if eq $role "serve-head" }}
  - {name: gcs-server, containerPort: 6379}
  - {name: dashboard, containerPort: 8265}
  {{- end }}
{{- if eq $role "ray-worker" }}
# Streams that the head is draining still need this pod's layers.
lifecycle:
  preStop:
    sleep: {seconds: {{ add (include "sink.deregisterSeconds" $) $.Values.drainSeconds }}}
{{- end }}
{{ include "sink.probes" (list 300 $alive $ready) }}
{{- end }}

{{/* Takes (list startupSeconds alive ready). */}}
{{- define "sink.probes" -}}
startupProbe:
  httpGet: {{ index . 1 | toJson }}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: {{ div (add (first .) 9) 10 }}
livenessProbe:
  httpGet: {{ index . 1 | toJson }}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {{ last . | toJson }}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 3
{{- end }}
