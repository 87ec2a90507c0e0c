# Every value of the first released chart, at its default.
model: ""
servedModelName: ""
maxModelLen: null
policy:
  sinkTokens: null
  window: null
  streamLimit: null
  pin: null
  maxSinkTokens: null
  overflow: null
  fullLayers: null
  horizonWindows: null
extraArgs: []
env: {}
envFrom: []
hfTokenSecret: {name: "", key: token}
apiKeySecret: {name: "", key: api-key}
image:
  repository: vllm-sink
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
replicas: 1
gpus: 1
cpuMode: false
resources:
  requests: {cpu: "4", memory: 16Gi}
shmSize: 8Gi
cache:
  existingClaim: ""
  createClaim: false
  size: 100Gi
  storageClassName: ""
  accessMode: ReadWriteMany
startupSeconds: 3600
drainSeconds: 600
strategy:
  type: RollingUpdate
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
port: 8000
service:
  type: ClusterIP
  annotations: {}
ingress:
  enabled: false
  className: ""
  host: ""
  paths: [/v1]
  tlsSecret: ""
  annotations: {}
sessionRouter:
  enabled: false
  replicas: 2
  image: docker.io/library/caddy:2.11.2
  resources:
    requests: {cpu: 250m, memory: 128Mi}
    limits: {memory: 1Gi}
autoscaling:
  enabled: false
  minReplicas: 1
  maxReplicas: 4
  targetRunning: 64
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
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
ray:
  mode: none
  nodes: 1
  engineArgs: {}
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
