apiVersion: 1
providers:
  - name: vllm-sink
    type: file
    options: {path: /etc/grafana/dashboards}
