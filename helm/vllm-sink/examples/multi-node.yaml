# One model over two nodes of eight 80 GB GPUs, on vLLM's Ray executor.
# Needs KubeRay, kube-prometheus-stack as the release `monitoring`, a default storage class with ReadWriteMany,
# and the secret.
model: meta-llama/Llama-3.1-405B-Instruct
policy: {window: 16368}
gpus: 8
ray: {mode: multiNode, nodes: 2}
resources:
  requests: {cpu: "32", memory: 256Gi}
shmSize: 32Gi
hfTokenSecret: {name: huggingface}
cache: {createClaim: true, size: 1Ti}
startupSeconds: 14400
serviceMonitor: {enabled: true, labels: {release: monitoring}}
