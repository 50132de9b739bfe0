# Changes the version of nftproxy in the DaemonSet kube-proxy, after swap-in.yaml.
spec:
  # The new pod takes over from the old one, which stays if it cannot.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  template:
    spec:
      containers:
        - name: kube-proxy
          image: IMAGE
