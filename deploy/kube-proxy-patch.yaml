# Keeps kube-proxy off the nodes labelled nftproxy/enabled=true:
#
#   kubectl -n kube-system patch daemonset kube-proxy --patch-file deploy/kube-proxy-patch.yaml
#
# It replaces any required node affinity. If the DaemonSet has one, add this
# expression to each of its terms instead.
spec:
  template:
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: nftproxy/enabled
                    operator: NotIn
                    values: ["true"]
