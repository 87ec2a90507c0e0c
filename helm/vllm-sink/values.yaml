# A Hugging Face name, or a path inside the pod. Required.
model: ""
# The name that clients send. Default: model.
servedModelName: ""
# How much the model sees. Default: its trained context.
maxModelLen: null

# Each key is the flag of the same name: sinkTokens is --kv-sink-tokens. null keeps the flag's default.
policy:
  sinkTokens: null
  window: null
  streamLimit: null
  pin: null
  maxSinkTokens: null
  overflow: null
  recallTokens: null
  fullLayers: null
  horizonWindows: null

# More arguments of `vllm serve`, one an item. They are passed as text, through no shell.
extraArgs: []
# Environment variables, as text.
env: {}
envFrom: []

# Secrets that already exist in the namespace.
hfTokenSecret: {name: "", key: token}
apiKeySecret: {name: "", key: api-key}
# The postgresql:// URL in which to store chats. With it, the Responses API keeps its history on the server.
sessionStoreSecret: {name: "", key: url}

# Build it from deploy/Dockerfile.
image:
  repository: vllm-sink
  # Default: the chart's appVersion.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 1
# GPUs of each pod; the model is split over them by tensor parallelism.
gpus: 1
# Runs without a GPU, slowly: for trying the chart.
cpuMode: false
# Besides the GPUs.
resources:
  requests: {cpu: "4", memory: 16Gi}
shmSize: 8Gi

# Holds downloaded weights and compiled graphs. By default it lives as long as the pod.
cache:
  existingClaim: ""
  createClaim: false
  size: 100Gi
  storageClassName: ""
  accessMode: ReadWriteMany

# How long a pod may take to download and load the model.
startupSeconds: 3600
# How long a stopping pod lets its open streams run.
drainSeconds: 600
# The default needs GPUs for one spare pod.
strategy:
  type: RollingUpdate
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}

# Of the pods and of the Service.
port: 8000
service:
  type: ClusterIP
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  # The API key guards /v1, but not /metrics, /tokenize or /invocations.
  paths: [/v1]
  tlsSecret: ""
  annotations: {}

# Sends requests with the same X-Session-ID to the same replica. Ray Serve does so without it.
sessionRouter:
  enabled: false
  replicas: 2
  image: docker.io/library/caddy:2.11.2
  resources:
    requests: {cpu: 250m, memory: 128Mi}
    limits: {memory: 1Gi}

# Replaces `replicas`. KEDA does the scaling, or with ray.mode "serve" Ray Serve itself.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # Streams a replica should run; keeps busy replicas once the queue is empty.
  targetRunning: 64
  # KEDA only: queued requests a replica, and the Prometheus that scrapes this release.
  targetWaiting: 4
  prometheusUrl: ""

podDisruptionBudget:
  enabled: false
  maxUnavailable: 1

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's sidecar. One dashboard shows every release, so enable it in one only.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

# Needs KubeRay. multiNode: one server over several pods. serve: replicas behind Ray Serve.
ray:
  mode: none
  # Pods that one copy of the model spans, by pipeline parallelism.
  nodes: 1
  # serve only: vLLM's arguments by their Python names, in place of extraArgs.
  engineArgs: {}
  # serve only: Ray Serve's HTTP front ends, and the head pod, which holds no model.
  ingressReplicas: 2
  headResources:
    requests: {cpu: "2", memory: 8Gi}

podAnnotations: {}
podLabels: {}
serviceAccountName: ""
runtimeClassName: ""
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
extraVolumes: []
extraVolumeMounts: []
# 2000 is the `vllm` user of the official image.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 2000
  fsGroup: 2000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
