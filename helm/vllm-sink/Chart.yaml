apiVersion: v2
name: vllm-sink
description: One model on vLLM with attention sinks, for endless streams in constant KV memory
type: application
# The one place that states the version: the wheel and the image take it from here.
version: &version 0.2.0
appVersion: *version
# The preStop sleep action.
kubeVersion: ">=1.30.0-0"
