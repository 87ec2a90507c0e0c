apiVersion: v2
name: vllm-sink
description: One model on vLLM with attention sinks, for endless streams in constant KV memory
type: application
version: 0.1.0
appVersion: 0.1.0
# The preStop sleep action.
kubeVersion: ">=1.30.0-0"
