# Puts nftproxy into the DaemonSet kube-proxy. docs/migrating.md has the command.
spec:
  # kube-proxy cannot hand over, so it has to end first.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  template:
    spec:
      containers:
        - name: kube-proxy
          image: IMAGE
          # The update moves on to the next node only once this one's rules are in.
          readinessProbe:
            httpGet: null # a probe can have only one method
            tcpSocket: null
            exec: {command: [/usr/local/bin/nftproxy, check, ready]}
            periodSeconds: 5
            timeoutSeconds: 5
