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
{{- end }}
{{- $labels := merge (include "sink.podLabels" (list $ $component) | fromYaml) $values.podLabels }}
{{- if not $holdsModel }}
{{- /* A RayService's head Service selects KubeRay's own value. */}}
{{- $labels = omit $labels "app.kubernetes.io/name" }}
{{- end -}}
metadata:
  labels: {{- toYaml $labels | nindent 4 }}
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
  initContainers: {{- include "sink.initContainers" $ | nindent 4 }}
  {{- else }}
  {{- $fields = merge $fields (dict "nodeSelector" $values.ray.headNodeSelector "tolerations" $values.ray.headTolerations) }}
  {{- end }}
  {{- include "sink.givenFields" $fields | indent 2 }}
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
      emptyDir: {medium: Memory, sizeLimit: {{ include "sink.shmSize" $ }}}
    - name: tmp
      emptyDir: {}
    {{- range $values.extraVolumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}

{{- define "sink.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* Sidecars are init containers that keep running, so they outlast the server's draining. */}}
{{- define "sink.initContainers" -}}
{{- $containers := .Values.initContainers | default list }}
{{- if or .Values.cache.existingClaim .Values.cache.createClaim }}
{{- $containers = append $containers (include "sink.cacheCheck" . | fromYaml) }}
{{- end }}
{{- range .Values.sidecars }}
{{- $containers = append $containers (set (deepCopy .) "restartPolicy" "Always") }}
{{- end }}
{{- range $containers }}
- {{ set (deepCopy .) "securityContext" (.securityContext | default $.Values.securityContext) | toJson }}
{{- else }} []
{{- end }}
{{- end }}

{{/* By default a CSI driver does not apply fsGroup to a ReadWriteMany volume. */}}
{{- define "sink.cacheCheck" -}}
name: check-cache
image: {{ include "sink.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
command:
  - sh
  - -c
  - >-
    mkdir -p "$VLLM_CACHE_ROOT" && test -w "$VLLM_CACHE_ROOT" || {
    echo "The cache's claim is not writable. Its storage class may ignore fsGroup:
    give the volume to the user or group in podSecurityContext."; exit 1; }
terminationMessagePolicy: FallbackToLogsOnError
env: {{- include "sink.plainEnv" . | nindent 2 }}
resources: {{ include "sink.modelResources" . }}
volumeMounts: {{ prepend (.Values.extraVolumeMounts | default list) (dict "name" "cache" "mountPath" "/cache") | toJson }}
{{- end }}

{{- define "sink.serverProcess" -}}
{{- if eq .Values.ray.mode "multiNode" -}}
# The arguments reach vLLM as "$@", so the shell never reads them; after exec, vLLM gets the SIGTERM.
command:
  - bash
  - -c
  - >-
    echo $BASHPID > "$HOME/server.pid" &&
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
lifecycle:
  preStop:
    exec:
      command: [python3, -c, {{ $.Files.Get "files/drain_head.py" | toJson }}]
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
