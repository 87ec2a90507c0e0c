image: {repository: registry.example/vllm-sink}
