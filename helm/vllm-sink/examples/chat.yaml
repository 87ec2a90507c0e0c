# A chat service: replicas that scale with the queue, each chat kept on its replica, and monitoring.
# Needs KEDA, the Prometheus operator, a ReadWriteMany storage class and the two secrets.
model: Qwen/Qwen3-8B
servedModelName: chat
policy:
  window: 8176
  # A chat that arrives cold computes four windows rather than all that could matter. This approximates.
  horizonWindows: 4
extraArgs:
  # A long prefill takes at most half of a step, so that other chats keep moving.
  - --max-num-batched-tokens=4096
  - --long-prefill-token-threshold=2048
hfTokenSecret: {name: huggingface}
apiKeySecret: {name: chat-api-key}
cache: {createClaim: true}
sessionRouter: {enabled: true}
autoscaling:
  enabled: true
  minReplicas: 2
  maxReplicas: 8
  prometheusUrl: http://prometheus-operated.monitoring.svc:9090
podDisruptionBudget: {enabled: true}
ingress:
  enabled: true
  host: chat.example.com
  tlsSecret: chat-tls
serviceMonitor: {enabled: true}
prometheusRule: {enabled: true}
dashboard: {enabled: true}
