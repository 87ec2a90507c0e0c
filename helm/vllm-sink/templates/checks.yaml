{{- /* Combinations of values that cannot work, or would be ignored. Renders nothing. */}}
{{- with .Values }}
{{- $mode := .ray.mode }}
{{- $maxReplicas := include "sink.maxReplicas" $ | int }}
{{- if not .model }}
{{- fail "Name the model: --set model=Qwen/Qwen3-8B" }}
{{- end }}
{{- if not .image.repository }}
{{- fail "This chart is not from a release, so it names no image. Build deploy/Dockerfile, push it and --set image.repository=REGISTRY/vllm-sink" }}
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
{{- if and .httpRoute.enabled (not .httpRoute.parentRefs) }}
{{- fail "httpRoute.enabled needs httpRoute.parentRefs, as in [{name: my-gateway}]." }}
{{- end }}
{{- $isPublished := or .ingress.enabled .httpRoute.enabled }}
{{- if and $isPublished (not (include "sink.checksKey" $)) (not .allowUnauthenticated) }}
{{- fail "ingress or httpRoute would open the model to anyone. Set apiKeySecret.name or, if something in front checks keys, allowUnauthenticated=true." }}
{{- end }}
{{- if and .networkPolicy.enabled (not .networkPolicy.from) (or $isPublished .serviceMonitor.enabled (ne .service.type "ClusterIP")) }}
{{- fail "The network policy would shut out your gateway, load balancer or Prometheus. List them in networkPolicy.from." }}
{{- end }}
{{- with dig "limits" "memory" "" (.resources | default dict) }}
{{- /* 256 sequences is the least that vLLM gives a GPU. */}}
{{- $pinned := include "sink.pinnedMib" (list $ 256) | int }}
{{- if le (include "sink.mib" . | int) $pinned }}
{{- fail (printf "A pod pins at least %d MiB for token ids and offloading, which resources.limits.memory cannot hold. Raise it, or lower policy.streamLimit, --max-num-seqs or kvOffloadingSize." $pinned) }}
{{- end }}
{{- end }}
{{- $store := include "sink.flagValue" (list $ "kv-session-store" (get .env "KV_SESSION_STORE")) }}
{{- if and .sessionDays (not (or .sessionStoreSecret.name $store .envFrom)) }}
{{- fail "sessionDays needs sessionStoreSecret.name." }}
{{- end }}
{{- if and (hasPrefix "sqlite" $store) (gt $maxReplicas 1) }}
{{- fail "Replicas cannot share an SQLite store. Put a postgresql:// URL in sessionStoreSecret." }}
{{- end }}
{{- if and .sessionRouter.byPrefix (not .sessionRouter.enabled) }}
{{- fail "sessionRouter.byPrefix needs sessionRouter.enabled." }}
{{- end }}
{{- if and .sessionRouter.byPrefix (has (int .port) (list 29000 (include "sink.prefixRouterPort" $ | int))) }}
{{- fail "vllm-router listens on this port. Choose another." }}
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
{{- if and (eq $mode "serve") (or .sessionStoreSecret.name .sessionDays) }}
{{- fail "Ray Serve has routes of its own, which store no chats. sessionStoreSecret needs another ray.mode." }}
{{- end }}
{{- if and (eq $mode "serve") (eq $maxReplicas 0) }}
{{- fail "ray.mode serve needs at least one replica." }}
{{- end }}
{{- end }}
