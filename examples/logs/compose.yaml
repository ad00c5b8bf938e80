# llamasrv, with rsyslog shipping its log. See docs/logs.md.
name: llamasrv

services:
  llamasrv:
    build: {context: ../.., dockerfile: docker/Dockerfile, target: cpu}
    environment:
      LLAMA_ARG_HF_REPO: HuggingFaceTB/SmolLM2-135M-Instruct
      LLAMA_LOG_FILE: /logs/llamasrv.log
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["cache:/cache", "logs:/logs"]
    read_only: true
    cap_drop: [ALL]
    cpus: 2
    mem_limit: 2g
    stop_grace_period: 15s
    restart: unless-stopped

  rsyslog:
    build:
      dockerfile_inline: |
        FROM debian:bookworm-slim
        RUN apt-get update && apt-get install -y --no-install-recommends rsyslog && rm -rf /var/lib/apt/lists
        CMD ["rsyslogd", "-n", "-iNONE"]
    environment:
      FORWARD: ${FORWARD:-off}
      FORWARD_HOST: ${FORWARD_HOST:-}
      FORWARD_PORT: ${FORWARD_PORT:-}
    volumes:
      - ./rsyslog.conf:/etc/rsyslog.conf:ro
      - logs:/logs:ro
      - spool:/var/spool/rsyslog
      - shipped:/var/log/llamasrv
    depends_on: [llamasrv] # the first to mount the volume gives it its permissions
    restart: unless-stopped

volumes: {cache: {}, logs: {}, spool: {}, shipped: {}}
