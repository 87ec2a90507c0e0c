# Tries the chart on a cluster without GPUs.
model: HuggingFaceTB/SmolLM2-135M-Instruct
cpuMode: true
policy: {window: 496}
resources:
  requests: {cpu: "2", memory: 4Gi}
shmSize: 1Gi
