# The node that the proxy runs on: start it with --hostname-override=node1.
apiVersion: v1
kind: Node
metadata:
  name: node1
spec:
  podCIDRs: [10.244.1.0/24]
status:
  addresses:
    - {type: InternalIP, address: 192.168.0.11}
