# As kubeadm writes it: every field is there, and nearly all hold a zero.
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: ""
hostnameOverride: ""
bindAddress: 0.0.0.0
clusterCIDR: 10.244.0.0/16,fd00:244::/32
clientConnection: {kubeconfig: /etc/proxy/kubeconfig, acceptContentTypes: "", contentType: "", qps: 0, burst: 0}
healthzBindAddress: ""
metricsBindAddress: ""
bindAddressHardFail: false
enableProfiling: false
showHiddenMetricsForVersion: ""
configSyncPeriod: 0s
detectLocalMode: ""
detectLocal: {bridgeInterface: "", interfaceNamePrefix: ""}
nodePortAddresses: null
oomScoreAdj: null
portRange: ""
iptables: {masqueradeBit: null, masqueradeAll: false, localhostNodePorts: null, syncPeriod: 0s, minSyncPeriod: 0s}
nftables: {masqueradeBit: null, masqueradeAll: false, syncPeriod: 0s, minSyncPeriod: 0s}
ipvs:
  {syncPeriod: 0s, minSyncPeriod: 0s, scheduler: "", excludeCIDRs: null, strictARP: false,
   tcpTimeout: 0s, tcpFinTimeout: 0s, udpTimeout: 0s}
conntrack:
  {maxPerCore: null, min: null, tcpEstablishedTimeout: null, tcpCloseWaitTimeout: null,
   tcpBeLiberal: false, udpTimeout: 0s, udpStreamTimeout: 0s}
logging:
  verbosity: 0
  flushFrequency: 0
  options: {text: {infoBufferSize: "0"}, json: {infoBufferSize: "0"}}
winkernel: {networkName: "", sourceVip: "", enableDSR: false, rootHnsEndpointName: "", forwardHealthCheckVip: false}
