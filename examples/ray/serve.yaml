# serve run examples/ray/serve.yaml
http_options:
  host: 127.0.0.1
  port: 8080
applications:
  - name: llamasrv
    import_path: llamasrv.replicas.app:build
    args:
      flags: -hf HuggingFaceTB/SmolLM2-135M-Instruct -c 8192 -np 4
      replicas: 2
