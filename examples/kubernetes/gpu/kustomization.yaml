# kubectl apply -k examples/kubernetes/gpu
resources: [../cpu]
patches:
  - path: deployment.yaml
