# A server, Prometheus and Grafana on one machine with a GPU: docker compose -f deploy/compose.yaml up
name: vllm-sink

services:
  server:
    build: {context: .., dockerfile: deploy/Dockerfile}
    image: vllm-sink:local
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --kv-policy=sink
      - --kv-window=${KV_WINDOW:-496}
      - --shutdown-timeout=60
    # Passed on where they are set.
    environment: [HF_TOKEN, VLLM_API_KEY, VLLM_NO_USAGE_STATS=1]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/cache"]
    shm_size: 8gb
    stop_grace_period: 90s
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/health"]
      interval: 10s
      start_period: 1h
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  prometheus:
    image: docker.io/prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - series:/prometheus

  grafana:
    image: docker.io/grafana/grafana:12.3.0
    depends_on: [prometheus]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/vllm-sink.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/vllm-sink.json:ro

volumes:
  models:
  series:
