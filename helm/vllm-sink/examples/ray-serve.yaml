# Replicas behind Ray Serve, which scales them and keeps each chat on its replica. Needs KubeRay.
model: Qwen/Qwen3-8B
servedModelName: chat
policy: {window: 8176}
ray:
  mode: serve
  engineArgs: {max_num_batched_tokens: 4096, long_prefill_token_threshold: 2048}
autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 8}
serviceMonitor: {enabled: true}
prometheusRule: {enabled: true}
