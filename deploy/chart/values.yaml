# A released chart knows its image. In a clone, say where "make image PUSH=..." put it.
image:
  repository: ""
  tag: ""
  digest: "" # sha256:..., which counts for more than the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Required: an address of the API server that works without a Service proxy,
# so not the ClusterIP of the Service "kubernetes".
apiServer:
  host: ""
  port: 6443

# Run only on nodes labelled nftproxy/enabled=true. With false, run on all but
# those labelled nftproxy/enabled=false.
trial: true

# False does the privileged steps in an init container, and leaves the main one
# with only NET_ADMIN and NET_RAW.
privileged: true

# Fields of a KubeProxyConfiguration. A change is applied with no restart.
# Required: mode, which should be your kube-proxy's.
config: {}

# Flags that have no field, such as --service-metrics.
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

podAnnotations: {}
podLabels: {}
priorityClassName: system-node-critical

resources:
  requests:
    cpu: 100m
    memory: 64Mi
nodeSelector: {}
affinity: {}
tolerations:
  - operator: Exists

# Nodes updated at a time, unless updateStrategy says otherwise. The new pod takes
# over from the old, so no health check fails. With maxUnavailable above 0 the old
# pod ends first instead, and the health ports are shut in between.
maxSurge: 1
maxUnavailable: 0
updateStrategy: {}
# With maxSurge, a value above 0 can stall an update: the DaemonSet controller may miss the moment.
minReadySeconds: 0

# These two need the Prometheus Operator. The PodMonitor opens the metrics port
# on every address of the node, unless config.metricsBindAddress is set.
podMonitor:
  enabled: false
  job: kube-proxy # the label that dashboards made for kube-proxy select
  labels: {}
alerts:
  enabled: false
  labels: {}

# A ConfigMap for Grafana's dashboard sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"
