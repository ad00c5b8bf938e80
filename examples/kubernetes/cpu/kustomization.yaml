# kubectl apply -k examples/kubernetes/cpu
resources: [deployment.yaml, service.yaml]
