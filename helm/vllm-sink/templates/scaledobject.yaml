{{- with .Values.autoscaling }}
{{- if and .enabled (eq $.Values.ray.mode "none") }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "sink.name" $ }}
  labels: {{- include "sink.labels" $ | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ include "sink.name" $ }}}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # The queue stays long while a new pod loads, and each change moves some chats.
        scaleUp:
          policies: [{type: Percent, value: 100, periodSeconds: 300}]
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 300}]
  triggers:
    {{- range $state, $target := dict "waiting" .targetWaiting "running" .targetRunning }}
    - type: prometheus
      name: {{ $state }}
      metadata:
        serverAddress: {{ toJson $.Values.autoscaling.prometheusUrl }}
        query: {{ printf "sum(vllm:num_requests_%s{%s})" $state (include "sink.series" $) | toJson }}
        threshold: {{ int $target | quote }}
        # No series is an error, not an empty queue.
        ignoreNullValues: "false"
    {{- end }}
{{- end }}
{{- end }}
