# A chat service: replicas that scale with the queue, each chat kept on its replica, and monitoring.
# Needs 80 GB GPUs, KEDA, ingress-nginx, kube-prometheus-stack as the release `monitoring` in that namespace,
# a default storage class with ReadWriteMany, and the three secrets.
model: Qwen/Qwen3-8B
servedModelName: chat
policy: {window: 8176}
extraArgs:
  # A long prefill takes at most half of a step, so that other chats keep moving.
  - --max-num-batched-tokens=4096
  - --long-prefill-token-threshold=2048
hfTokenSecret: {name: huggingface}
apiKeySecret: {name: chat-api-key}
cache: {createClaim: true}
sessionRouter: {enabled: true, byPrefix: true}
autoscaling:
  enabled: true
  minReplicas: 2
  maxReplicas: 8
  # `vllm-sink plan` fits 51 streams.
  targetRunning: 40
  prometheusUrl: http://prometheus-operated.monitoring.svc:9090
podDisruptionBudget: {enabled: true}
ingress:
  enabled: true
  className: nginx
  host: chat.example.com
  tlsSecret: chat-tls
serviceMonitor: {enabled: true, labels: {release: monitoring}}
prometheusRule: {enabled: true, labels: {release: monitoring}}
dashboard: {enabled: true}
