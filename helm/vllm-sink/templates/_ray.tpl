{{/* vLLM keeps no tensors in Ray's object store, which would otherwise take a third of the memory. */}}
{{- define "sink.objectStoreBytes" -}}
536870912
{{- end }}

{{/* Takes (list $ headRole workerRole minWorkers maxWorkers). */}}
{{- define "sink.rayCluster" -}}
{{- $ := first . }}
{{- $store := dict "object-store-memory" (include "sink.objectStoreBytes" $) -}}
rayVersion: 2.61.0
# Without a token, whoever reaches Ray's ports can run code in the pods.
authOptions: {mode: token}
headGroupSpec:
  # KubeRay's head Service publishes pods that are not ready, so workers can join a head that waits for them.
  rayStartParams: {{ merge (ternary (dict "num-cpus" "0" "num-gpus" "0") dict (eq (index . 1) "serve-head")) $store | toJson }}
  template: {{- include "sink.pod" (list $ (index . 1)) | nindent 4 }}
workerGroupSpecs:
  - groupName: model
    {{- if eq $.Values.ray.mode "multiNode" }}
    replicas: {{ index . 3 }}
    {{- end }}
    minReplicas: {{ index . 3 }}
    maxReplicas: {{ index . 4 }}
    # KubeRay counts GPUs by itself only under the resource names that it knows.
    rayStartParams: {{ merge (ternary dict (dict "num-gpus" (toJson $.Values.gpus)) $.Values.cpuMode) $store | toJson }}
    template: {{- include "sink.pod" (list $ (index . 2)) | nindent 6 }}
{{- end }}
