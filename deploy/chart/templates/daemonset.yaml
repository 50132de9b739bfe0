{{- range $key, $_ := include "nftproxy.selector" . | fromYaml }}
{{- if hasKey (default dict $.Values.podLabels) $key }}
{{- fail (printf "podLabels cannot set %s, by which the DaemonSet finds its pods" $key) }}
{{- end }}
{{- end }}
{{- $nodes := merge (deepCopy (default dict .Values.nodeSelector)) (dict "kubernetes.io/os" "linux") }}
{{- if .Values.trial }}
{{- $_ := set $nodes "nftproxy/enabled" "true" }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "nftproxy.metadata" (dict "root" .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "nftproxy.selector" . | nindent 6 }}
  updateStrategy:
    {{- include "nftproxy.updateStrategy" . | nindent 4 }}
  {{- with .Values.minReadySeconds }}
  minReadySeconds: {{ int . }}
  {{- end }}
  template:
    metadata:
      labels:
        {{- include "nftproxy.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- include "nftproxy.strings" . | trim | nindent 8 }}
        {{- end }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- include "nftproxy.strings" . | trim | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      {{- /* An upgrade with --reuse-values may lack the value. */}}
      {{- with dig "priorityClassName" "system-node-critical" .Values.AsMap }}
      priorityClassName: {{ quote . }}
      {{- end }}
      hostNetwork: true
      # The cluster's DNS is a Service, so it cannot resolve the API server's name.
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        {{- toYaml $nodes | nindent 8 }}
      affinity:
        {{- include "nftproxy.affinity" . | nindent 8 }}
      tolerations:
        {{- toYaml .Values.tolerations | nindent 8 }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ .Release.Name | quote }}
        # Every program that writes legacy iptables takes this lock.
        - name: xtables-lock
          hostPath:
            path: /run/xtables.lock
            type: FileOrCreate
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- if not .Values.privileged }}
      initContainers:
        - name: init
          {{- include "nftproxy.container" . | nindent 10 }}
          args:
            - --init-only
          securityContext:
            privileged: true
      {{- end }}
      containers:
        - name: nftproxy
          {{- include "nftproxy.container" . | nindent 10 }}
          securityContext:
            {{- if .Values.privileged }}
            privileged: true
            {{- else }}
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW]
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            {{- end }}
          # No ports are declared: on the host's network, the scheduler would keep a new pod from starting beside the old.
          readinessProbe:
            {{- include "nftproxy.probe" "ready" | nindent 12 }}
            periodSeconds: 5
            # A pod that ends soon after it has taken over must halt the update too.
            successThreshold: 3
          livenessProbe:
            {{- include "nftproxy.probe" "live" | nindent 12 }}
            periodSeconds: 20
            failureThreshold: 6
