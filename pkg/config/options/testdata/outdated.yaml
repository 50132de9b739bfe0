# Written by hand long ago, with fields and gates that have since gone.
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
metadata:
  name: proxy
featureGates:
  "SupportIPVSProxyMode": true
resourceContainer: /proxy
mode: "ipvs"
bindAddress: 192.168.0.11
hostnameOverride: worker
metricsBindAddress: 0.0.0.0
clientConnection:
  kubeconfig: /etc/proxy/kubeconfig
conntrack:
  max: 0
  maxPerCore: 0
  tcpCloseWaitTimeout: 0s
ipvs:
  masqueradeAll: true
  scheduler: "mh"
