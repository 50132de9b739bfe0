# Hand-written, so without the API server's defaults.
apiVersion: v1
kind: Service
metadata:
  name: web
  annotations:
    note: "café"
spec:
  clusterIP: 10.96.0.10
  sessionAffinity: ClientIP
  ports:
    - port: 80
      targetPort: 8080
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web-1
  labels:
    kubernetes.io/service-name: web
ports:
  - port: 8080
endpoints:
  - addresses: [10.244.1.2]
  - addresses: [10.244.1.3]
    conditions:
      ready: false
---
apiVersion: v1
kind: Node
metadata:
  name: node-1
spec:
  podCIDR: 10.244.1.0/24
---
apiVersion: networking.k8s.io/v1
kind: ServiceCIDR
metadata:
  name: kubernetes
spec:
  cidrs: [10.96.0.0/12]
