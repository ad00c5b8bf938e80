apiVersion: v1
kind: Service
metadata:
  name: llamasrv
spec:
  selector: {app.kubernetes.io/name: llamasrv}
  ports:
    - {name: http, port: 8080, targetPort: http}
  sessionAffinity: ClientIP # a client returns to the pod that has its cache
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: llamasrv
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: llamasrv}
