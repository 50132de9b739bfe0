{{- if .Values.podMonitor.enabled }}
{{- $config := include "nftproxy.config" . | fromYaml }}
{{- $metrics := include "nftproxy.listener" (dict "address" $config.metricsBindAddress "port" 10249) | fromYaml }}
{{- if regexMatch `^(127\.|::1$)` $metrics.host }}
{{- fail "podMonitor.enabled needs a config.metricsBindAddress that Prometheus can reach, not a loopback one" }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "nftproxy.metadata" (dict "root" . "labels" .Values.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "nftproxy.selector" . | nindent 6 }}
  podMetricsEndpoints:
    # Keeps a Service's namespace label from being replaced by the pod's.
    - honorLabels: true
      relabelings:
        # The pod declares no ports, so each container is a target with no port.
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_name], regex: nftproxy}
        - {targetLabel: __address__, sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", replacement: "$1:{{ $metrics.port }}"}
        - {targetLabel: __address__, sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", replacement: "[$1]:{{ $metrics.port }}"}
        - targetLabel: job
          replacement: {{ quote .Values.podMonitor.job }}
        - targetLabel: node
          sourceLabels: [__meta_kubernetes_pod_node_name]
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "nftproxy.metadata" (dict "root" . "labels" .Values.alerts.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "nftproxy.metadata" (dict "root" . "suffix" "-dashboard" "labels" .Values.dashboard.labels) | nindent 2 }}
data:
  nftproxy.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
