# A Service whose only pod is not ready, so connections are rejected at once.
apiVersion: v1
kind: Service
metadata:
  name: db
spec:
  clusterIP: 10.96.0.54
  ports:
    - port: 5432
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: db-1
  labels:
    kubernetes.io/service-name: db
addressType: IPv4
ports:
  - port: 5432
endpoints:
  - addresses: [10.244.1.9]
    nodeName: node1
    targetRef: {kind: Pod, name: db-0}
    conditions: {ready: false, serving: false}
