# Changes the version of nftproxy in the DaemonSet kube-proxy. docs/migrating.md has the command.
spec:
  # The new pod takes over from the old one, which stays if it cannot.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  template:
    spec:
      containers:
        - name: kube-proxy
          image: IMAGE
          # On the host's network, a declared port would keep the new pod from starting beside the old.
          ports: null
          # The old pod would answer an HTTP probe, and with no probe even a broken pod is ready.
          readinessProbe:
            httpGet: null
            tcpSocket: null
            exec: {command: [/usr/local/bin/nftproxy, check, ready]}
            periodSeconds: 5
            timeoutSeconds: 5
            # A pod that ends soon after it has taken over must halt the update too.
            successThreshold: 3
