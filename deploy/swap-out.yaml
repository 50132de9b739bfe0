# Puts kube-proxy back into its DaemonSet, after any number of upgrades of nftproxy.
spec:
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  template:
    spec:
      containers:
        - name: kube-proxy
          image: IMAGE
          # kube-proxy could never pass nftproxy's probe.
          readinessProbe: null
