# Without a GPU: docker compose -f deploy/compose.yaml -f deploy/compose.cpu.yaml up
services:
  server:
    environment: [VLLM_SINK_CPU=1]
    deploy: !reset null
