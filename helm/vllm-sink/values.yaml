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

# GiB of host memory in which each replica parks idle chats' KV blocks: --kv-offloading-size.
kvOffloadingSize: null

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
# Days from a stored chat's last change to its expiry. Default: 30.
sessionDays: null

image:
  # A released chart names its own image. In a clone, build deploy/Dockerfile and name that.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 1
# GPUs of each pod; the model is split over them by tensor parallelism.
gpus: 1
# Such as amd.com/gpu or nvidia.com/mig-3g.40gb.
gpuResource: nvidia.com/gpu
# Runs without a GPU, slowly: for trying the chart.
cpuMode: false
# Besides the GPUs. Unless you give one, the memory request follows gpus, the stream limit and offloading.
resources:
  requests: {cpu: "4"}
# kvOffloadingSize is added to it.
shmSize: 8Gi

# Holds downloaded weights and compiled graphs. By default it lives as long as the pod.
cache:
  existingClaim: ""
  createClaim: false
  # Leaves that claim in place after `helm uninstall`.
  keep: true
  size: 100Gi
  storageClassName: ""
  accessMode: ReadWriteMany

# How long a pod may take to download and load the model.
startupSeconds: 3600
# How long a stopping pod lets its open streams run.
drainSeconds: 600
# The default needs GPUs for one spare pod. Ray Serve follows its maxSurge.
strategy:
  type: RollingUpdate
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}

# Of the pods and of the Service.
port: 8000
service:
  type: ClusterIP
  annotations: {}

# Lets ingress or httpRoute publish a model that checks no API key.
allowUnauthenticated: false
ingress:
  enabled: false
  className: ""
  host: ""
  # The API key guards /v1, but not /metrics, /tokenize or /invocations.
  paths: [/v1]
  tlsSecret: ""
  # By default ingress-nginx refuses a chat of 1 MB, and gives up on an answer after 60 s. The server takes 576 MiB.
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: 576m
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
# The same through the Gateway API.
httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  paths: [/v1]
  # For a whole answer. 0s is no limit; "" is the gateway's default.
  timeout: 0s
  annotations: {}

# Closes every port but the API's and the metrics'. Outgoing traffic stays open.
networkPolicy:
  enabled: false
  # NetworkPolicy peers that may reach those. Default: the pods of this namespace.
  from: []
  # ray.mode serve only: the peer that is KubeRay's operator.
  rayOperator:
    namespaceSelector: {}
    podSelector:
      matchLabels: {app.kubernetes.io/component: kuberay-operator}

# Requests with the same value in this header go to the same replica, by sessionRouter or Ray Serve.
sessionHeader: X-Session-ID
sessionRouter:
  enabled: false
  # Adds vllm-router, which sends a request without the header to the replica that has seen its start.
  byPrefix: false
  # More arguments of vllm-router.
  prefixArgs: []
  # Default: 2, or 1 with byPrefix, since vllm-routers do not share what they have seen.
  replicas: null
  image: docker.io/library/caddy:2.11.2
  resources:
    requests: {cpu: 250m, memory: 128Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Replaces `replicas`. KEDA does the scaling, or with ray.mode "serve" Ray Serve itself.
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  # Streams a replica should run; keeps busy replicas once the queue is empty. Below what `plan` says fit.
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

# Needs KubeRay 1.6.0 or later. multiNode: one server over several pods. serve: replicas behind Ray Serve.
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
  headNodeSelector: {}
  headTolerations: []

# Containers of the pods that hold the model. They get `securityContext` unless they have their own,
# and can mount the volumes cache, tmp and extraVolumes.
initContainers: []
sidecars: []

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
