# As a Python template renders it: capitalised booleans, and keys with no value.
kind: KubeProxyConfiguration
apiVersion: kubeproxy.config.k8s.io/v1alpha1
mode: ipvs
hostnameOverride: "Worker"
clusterCIDR: "10.244.0.0/16"
configSyncPeriod:
enableProfiling: True
portRange:
nodePortAddresses: []
clientConnection:
  kubeconfig:
  acceptContentTypes:
  qps: 20
iptables:
  masqueradeAll: True
  masqueradeBit: 12
ipvs:
  scheduler: sh
  strictARP: True
  excludeCIDRs: ["192.0.2.0/24"]
  syncPeriod: 45s
  minSyncPeriod: 2s
