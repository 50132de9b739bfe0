# A Service with three pods. In a cluster, a controller writes the EndpointSlice.
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  type: NodePort
  clusterIP: 10.96.0.80
  ports:
    - {name: http, port: 80, nodePort: 30080}
    - {name: quic, port: 443, nodePort: 30443, protocol: UDP}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-1
  labels:
    kubernetes.io/service-name: web
addressType: IPv4
ports:
  - {name: http, port: 8080}
  - {name: quic, port: 8080, protocol: UDP}
endpoints:
  - {addresses: [10.244.1.2], nodeName: node1, targetRef: {kind: Pod, name: web-a}}
  - {addresses: [10.244.1.3], nodeName: node1, targetRef: {kind: Pod, name: web-b}}
  - {addresses: [10.244.1.4], nodeName: node1, targetRef: {kind: Pod, name: web-c}}
