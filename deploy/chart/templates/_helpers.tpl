{{- define "nftproxy.selector" -}}
app.kubernetes.io/name: nftproxy
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The metadata of an object. Takes the root, and optionally a name suffix and more labels. */}}
{{- define "nftproxy.metadata" -}}
name: {{ print .root.Release.Name (default "" .suffix) | quote }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- merge (include "nftproxy.selector" .root | fromYaml) (default dict .labels) | toYaml | nindent 2 }}
{{- end }}

{{/* The configuration file. A kubeconfig path copied from kube-proxy's would not exist in this pod. */}}
{{- define "nftproxy.config" -}}
{{- if not (kindIs "string" (dig "mode" nil (default dict .Values.config))) }}
{{- fail "set config.mode to the mode of your kube-proxy: iptables, ipvs or nftables. Another mode changes behaviour, and can close a firewall. On a node that runs kube-proxy, \"curl 127.0.0.1:10249/proxyMode\" prints it. If config was copied from kube-proxy's ConfigMap, check that one's name and key" }}
{{- end }}
{{- $config := merge (dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration") (deepCopy .Values.config) }}
{{- $_ := unset (default dict $config.clientConnection) "kubeconfig" }}
{{- if kindIs "slice" $config.clusterCIDR }}
{{- $_ := set $config "clusterCIDR" (join "," $config.clusterCIDR) }}
{{- end }}
{{- if and .Values.podMonitor.enabled (not $config.metricsBindAddress) }}
{{- $_ := set $config "metricsBindAddress" (ternary "[::]:10249" "0.0.0.0:10249" (contains ":" (default "" $config.bindAddress))) }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{/* Splits a listen address, which may lack its port. A wildcard gives an empty host. */}}
{{- define "nftproxy.listener" -}}
{{- $host := default "" .address }}
{{- $port := .port }}
{{- if regexMatch `^(\[.*\]|[^:]*):[0-9]+$` $host }}
{{- $port = regexFind "[0-9]+$" $host }}
{{- $host = regexReplaceAll ":[0-9]+$" $host "" }}
{{- end }}
{{- $host = trimAll "[]" $host -}}
host: {{ ternary "" $host (has $host (list "0.0.0.0" "::")) | quote }}
port: {{ $port }}
{{- end }}

{{/* Not an HTTP probe: the pod that this one replaces, or a kube-proxy, would answer it. */}}
{{- define "nftproxy.probe" -}}
exec:
  command: [nftproxy, check, {{ . }}]
timeoutSeconds: 5
{{- end }}

{{/*
The user's affinity, with each required term narrowed. Fargate, Auto Mode and virtual nodes
run no DaemonSets, and a pod that stays Pending there would stall every update.
*/}}
{{- define "nftproxy.affinity" -}}
{{- $ours := list
  (dict "key" "nftproxy/enabled" "operator" "NotIn" "values" (list "false"))
  (dict "key" "eks.amazonaws.com/compute-type" "operator" "NotIn" "values" (list "fargate" "auto"))
  (dict "key" "type" "operator" "NotIn" "values" (list "virtual-kubelet")) }}
{{- $affinity := deepCopy (default dict .Values.affinity) }}
{{- $terms := list }}
{{- range dig "nodeAffinity" "requiredDuringSchedulingIgnoredDuringExecution" "nodeSelectorTerms" (list dict) $affinity }}
{{- $terms = append $terms (set . "matchExpressions" (concat (default list .matchExpressions) $ours)) }}
{{- end }}
{{- $required := dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) }}
{{- toYaml (mergeOverwrite $affinity (dict "nodeAffinity" $required)) }}
{{- end }}

{{/* Labels or annotations. Helm reads an unquoted 10249 or true as a number or a boolean. */}}
{{- define "nftproxy.strings" -}}
{{- range $key, $value := . }}
{{ quote $key }}: {{ ternary $value (toJson $value) (kindIs "string" $value) | quote }}
{{- end }}
{{- end }}

{{- define "nftproxy.updateStrategy" -}}
{{- $strategy := default dict .Values.updateStrategy }}
{{- $rolling := default dict $strategy.rollingUpdate }}
{{- $none := list "0" "0%" }}
{{- $unavailable := dig "maxUnavailable" (default 0 .Values.maxUnavailable) $rolling }}
{{- /* Kubernetes takes exactly one of the two. An upgrade with --reuse-values may lack maxSurge. */}}
{{- $surge := dig "maxSurge" (ternary (dig "maxSurge" 1 .Values.AsMap) 0 (has (toString $unavailable) $none)) $rolling }}
{{- if not (has (toString $surge) $none) }}
{{- $unavailable = 0 }}
{{- else if has (toString $unavailable) $none }}
{{- $unavailable = 1 }}
{{- end -}}
type: {{ default "RollingUpdate" $strategy.type }}
{{- if ne (toString $strategy.type) "OnDelete" }}
rollingUpdate:
  maxSurge: {{ $surge }}
  maxUnavailable: {{ $unavailable }}
{{- end }}
{{- end }}

{{- define "nftproxy.image" -}}
{{- $tag := default .Chart.AppVersion .Values.image.tag }}
{{- if not (or $tag .Values.image.digest) }}
{{- fail "set image.tag or image.digest" }}
{{- end }}
{{- required "set image.repository to where \"make image PUSH=...\" put the image" .Values.image.repository }}
{{- with $tag }}:{{ . }}{{ end }}
{{- with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* What the init container and the main one share. */}}
{{- define "nftproxy.container" -}}
image: {{ include "nftproxy.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
env:
  - name: NODE_NAME
    valueFrom:
      fieldRef:
        fieldPath: spec.nodeName
  - name: KUBERNETES_SERVICE_HOST
    value: {{ required "set apiServer.host: a Service proxy cannot reach the API server through a Service" .Values.apiServer.host | quote }}
  - name: KUBERNETES_SERVICE_PORT
    value: {{ quote .Values.apiServer.port }}
  {{- with .Values.extraEnv }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
volumeMounts:
  - name: config
    mountPath: /etc/nftproxy
    readOnly: true
  - name: xtables-lock
    mountPath: /run/xtables.lock
  {{- with .Values.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
resources:
  {{- toYaml .Values.resources | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
command:
  - nftproxy
  - --config=/etc/nftproxy/config.yaml
  - --hostname-override=$(NODE_NAME)
  {{- range .Values.extraArgs }}
  - {{ quote . }}
  {{- end }}
{{- end }}
