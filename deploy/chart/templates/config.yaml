apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "nftproxy.metadata" (dict "root" .) | nindent 2 }}
data:
  config.yaml: |
    {{- include "nftproxy.config" . | nindent 4 }}
