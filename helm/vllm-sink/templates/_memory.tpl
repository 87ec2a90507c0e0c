{{/* Takes (list $ flag default): the last value that extraArgs or ray.engineArgs give one of vLLM's flags. */}}
{{- define "sink.flagValue" -}}
{{- $values := (first .).Values }}
{{- $flag := index . 1 }}
{{- $found := get ($values.ray.engineArgs | default dict) (replace "-" "_" $flag) | default (last .) }}
{{- $previous := "" }}
{{- range $argument := $values.extraArgs }}
{{- $parts := toString $argument | splitn "=" 2 }}
{{- $name := replace "_" "-" $parts._0 | trimPrefix "--" }}
{{- if eq $previous $flag }}
{{- $found = $argument }}
{{- else if and (eq $name $flag) $parts._1 }}
{{- $found = $parts._1 }}
{{- end }}
{{- $previous = ternary "" $name (contains "=" (toString $argument)) }}
{{- end }}
{{- $found }}
{{- end }}

{{/* A Kubernetes quantity in MiB, rounded up. */}}
{{- define "sink.mib" -}}
{{- $units := dict "k" 1e3 "K" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 "m" 0.001 }}
{{- $unit := regexFind "[A-Za-z]+$" (toString .) }}
{{- divf (mulf (trimSuffix $unit (toString .)) (get $units $unit | default 1)) 1048576 | ceil | int }}
{{- end }}

{{- define "sink.offloadingMib" -}}
{{ include "sink.flagValue" (list . "kv-offloading-size" .Values.kvOffloadingSize) | float64 | mulf 1024 | ceil | int }}
{{- end }}

{{/* Takes (list $ sequences): what a pod pins at start-up, if --max-num-seqs defaults to `sequences`. */}}
{{- define "sink.pinnedMib" -}}
{{- $ := first . }}
{{- $policy := $.Values.policy }}
{{- $sequences := include "sink.flagValue" (list $ "max-num-seqs" (ternary 16 (last .) $.Values.cpuMode)) | float64 }}
{{- $cache := ternary (add $policy.window ($policy.sinkTokens | default 16)) (int $.Values.maxModelLen) (not (empty $policy.window)) }}
{{- $default := ternary (int $.Values.maxModelLen) (max 1048576 (mul 2 $cache)) (not (empty (and $policy.fullLayers $.Values.maxModelLen))) }}
{{- $limit := include "sink.flagValue" (list $ "kv-stream-limit" ($policy.streamLimit | default $default)) | float64 }}
{{- add (divf (mulf $.Values.gpus 4 $sequences $limit) 1048576 | ceil | int) (include "sink.offloadingMib" $) }}
{{- end }}

{{/* 8 GiB for the server and 4 GiB for each worker, besides what is pinned on an H100. */}}
{{- define "sink.memoryRequest" -}}
{{- $mib := add 8192 (mul 4096 .Values.gpus) (include "sink.pinnedMib" (list . 1024)) }}
{{- $limit := dig "limits" "memory" "" (.Values.resources | default dict) }}
{{- if and $limit (lt (include "sink.mib" $limit | int) $mib) }}
{{- $limit }}
{{- else }}
{{- $mib }}Mi
{{- end }}
{{- end }}

{{- define "sink.modelResources" -}}
{{- $gpus := ternary dict (dict "limits" (dict .Values.gpuResource .Values.gpus)) .Values.cpuMode }}
{{- merge $gpus (deepCopy (.Values.resources | default dict)) (dict "requests" (dict "memory" (include "sink.memoryRequest" .))) | toJson }}
{{- end }}

{{/* vLLM keeps offloaded blocks in /dev/shm. */}}
{{- define "sink.shmSize" -}}
{{ add (include "sink.mib" .Values.shmSize) (include "sink.offloadingMib" .) }}Mi
{{- end }}
