# Services with mistakes, and a developer who may only look.
apiVersion: v1
kind: Service
metadata: {name: typo}
spec:
  selector: {app: wbe}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: v1
kind: Service
metadata:
  name: half
  annotations: {nftproxy/balance: fastest}
spec:
  selector: {half: "yes"}
  clusterIP: 10.96.0.82
  ports: [{port: 80, targetPort: http}]
---
apiVersion: v1
kind: Service
metadata: {name: closed}
spec:
  selector: {half: "yes"}
  ports: [{port: 80, targetPort: 9999}]
---
apiVersion: v1
kind: Pod
metadata: {name: named, labels: {half: "yes"}}
spec:
  terminationGracePeriodSeconds: 1
  containers:
    - name: web
      image: registry.k8s.io/e2e-test-images/agnhost:2.56
      args: [netexec]
      ports: [{name: http, containerPort: 8080}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: developer}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: view}
subjects: [{kind: ServiceAccount, name: developer, namespace: default}]
