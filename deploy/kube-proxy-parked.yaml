# Follows kube-proxy-patch.yaml once every node has nftproxy. It keeps kube-proxy off all nodes, new ones
# too, but for those labelled nftproxy/enabled=false. So the DaemonSet stays, and a label takes a node back.
spec:
  template:
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: nftproxy/enabled
                    operator: In
                    values: ["false"]
