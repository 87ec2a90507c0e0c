{{- /* Combinations of values that cannot work, or would be ignored. Renders nothing. */}}
{{- with .Values }}
{{- $mode := .ray.mode }}
{{- $maxReplicas := include "sink.maxReplicas" $ | int }}
{{- if not .model }}
{{- fail "Name the model: --set model=Qwen/Qwen3-8B" }}
{{- end }}
{{- if or (eq .image.tag "latest") (hasSuffix ":latest" .sessionRouter.image) }}
{{- fail "The tag latest lets replicas run different versions. Name a version." }}
{{- end }}
{{- if and .cache.existingClaim .cache.createClaim }}
{{- fail "Set cache.existingClaim or cache.createClaim, not both." }}
{{- end }}
{{- if and (include "sink.cacheOnOneNode" $) (or (gt $maxReplicas 1) (ne $mode "none")) }}
{{- fail "Several pods cannot share a ReadWriteOnce claim. Use cache.accessMode ReadWriteMany, or no claim." }}
{{- end }}
{{- if gt (include "sink.minReplicas" $ | int) $maxReplicas }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas." }}
{{- end }}
{{- if and .ingress.enabled (not .ingress.host) }}
{{- fail "ingress.enabled needs ingress.host." }}
{{- end }}
{{- if and .sessionRouter.enabled (ne $mode "none") }}
{{- fail "sessionRouter is for ray.mode none: Ray Serve keeps sessions itself, and multiNode is one replica." }}
{{- end }}
{{- if and (eq $mode "none") (gt (int .ray.nodes) 1) }}
{{- fail "ray.nodes needs ray.mode multiNode or serve." }}
{{- end }}
{{- if and .cpuMode (or (eq $mode "multiNode") (gt (int .ray.nodes) 1)) }}
{{- fail "cpuMode cannot spread a model over nodes." }}
{{- end }}
{{- if and (eq $mode "none") .autoscaling.enabled (not .autoscaling.prometheusUrl) }}
{{- fail "KEDA reads the queue from Prometheus: set autoscaling.prometheusUrl." }}
{{- end }}
{{- if and (eq $mode "multiNode") (ne $maxReplicas 1) }}
{{- fail "ray.mode multiNode runs one replica. For more, use ray.mode serve with ray.nodes." }}
{{- end }}
{{- if and (ne $mode "serve") .ray.engineArgs }}
{{- fail "ray.engineArgs is for ray.mode serve. Use extraArgs." }}
{{- end }}
{{- if and (eq $mode "serve") .extraArgs }}
{{- fail "Ray Serve takes no command line. Move extraArgs to ray.engineArgs, as in {max_num_seqs: 64}." }}
{{- end }}
{{- if and (eq $mode "serve") .apiKeySecret.name }}
{{- fail "Ray Serve checks no API key, so apiKeySecret would leave the model open. Check keys in a gateway." }}
{{- end }}
{{- if and (eq $mode "serve") .sessionStoreSecret.name }}
{{- fail "Ray Serve has routes of its own, which store no chats. sessionStoreSecret needs another ray.mode." }}
{{- end }}
{{- if and (eq $mode "serve") (eq $maxReplicas 0) }}
{{- fail "ray.mode serve needs at least one replica." }}
{{- end }}
{{- end }}
