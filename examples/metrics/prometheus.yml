# prometheus --config.file=examples/metrics/prometheus.yml --web.listen-address=127.0.0.1:9090
scrape_configs:
  - job_name: llamasrv
    scrape_interval: 5s
    # With --api-key:
    # authorization: {credentials_file: /etc/prometheus/llamasrv.key}
    static_configs:
      - targets: ["127.0.0.1:8080"]
