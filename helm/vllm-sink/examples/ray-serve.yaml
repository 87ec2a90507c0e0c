# Replicas behind Ray Serve, which scales them and keeps each chat on its replica.
# Needs 80 GB GPUs, KubeRay, and kube-prometheus-stack as the release `monitoring`.
model: Qwen/Qwen3-8B
servedModelName: chat
policy: {window: 8176}
ray:
  mode: serve
  engineArgs: {max_num_batched_tokens: 4096, long_prefill_token_threshold: 2048}
# `vllm-sink plan` fits 51 streams.
autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 8, targetRunning: 40}
serviceMonitor: {enabled: true, labels: {release: monitoring}}
prometheusRule: {enabled: true, labels: {release: monitoring}}
