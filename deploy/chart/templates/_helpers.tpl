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
{{- if not .Values.config }}
{{- fail "config is empty. If it was copied from kube-proxy, check the ConfigMap's name and key; for the defaults, leave config out" }}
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

{{- define "nftproxy.probe" -}}
httpGet:
  path: {{ .path }}
  port: health
  {{- with .host }}
  host: {{ quote . }}
  {{- end }}
timeoutSeconds: 5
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
{{- if not (has (toString (default 0 $rolling.maxSurge)) (list "0" "0%")) }}
{{- fail "updateStrategy.rollingUpdate.maxSurge must be 0: two pods cannot share a node's ports, and the rules keep serving between them" }}
{{- end -}}
type: {{ default "RollingUpdate" $strategy.type }}
{{- if ne (toString $strategy.type) "OnDelete" }}
rollingUpdate:
  maxSurge: 0
  maxUnavailable: {{ default .Values.maxUnavailable $rolling.maxUnavailable }}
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
