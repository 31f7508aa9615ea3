# The service, Redis, Prometheus and Grafana on one machine. docs/deployment.md has the steps.
name: agcn

x-agcn: &agcn
  image: agcn-serve
  build: {context: .., target: cpu}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - type: bind
      source: ${AGCN_PROJECT:?the absolute path of the directory that holds agcn.yaml}
      target: /project
      read_only: true
  depends_on:
    redis: {condition: service_healthy}

x-store: &store
  AGCN_STORE__URL: redis://:${REDIS_PASSWORD:?make one with openssl rand -hex 24}@redis:6379

services:
  agcn:
    <<: *agcn
    command: [serve, --host, 0.0.0.0, --workers, "${WORKERS:-2}", --config, /project/agcn.yaml]
    environment:
      <<: *store
      AGCN_API_KEY: ${AGCN_API_KEY:?make one with openssl rand -hex 24}
      AGCN_READ_KEY: ${AGCN_READ_KEY:?make one with openssl rand -hex 24}
      AGCN_EVENTS_KEY: ${AGCN_EVENTS_KEY:-}
    ports: ["127.0.0.1:8000:8000"]
    networks: [default, store]
    restart: unless-stopped
    stop_grace_period: 30s

  load:
    <<: *agcn
    profiles: [load]
    command: [load, --config, /project/agcn.yaml]
    environment:
      <<: *store
      TMPDIR: /tmp # A load spills its partitions to disk.
    volumes:
      - {type: bind, source: "${AGCN_PROJECT}", target: /project, read_only: true}
      - {type: volume, target: /tmp}
    networks: [store]
    healthcheck: {disable: true}

  retrain:
    <<: *agcn
    image: agcn-serve-train
    build: {context: .., target: train}
    profiles: [retrain]
    command: [retrain, --every, "${RETRAIN_EVERY:-1d}", --config, /project/agcn.yaml]
    environment:
      <<: *store
      TMPDIR: /tmp
    volumes:
      - {type: bind, source: "${AGCN_PROJECT}", target: /project} # It writes the models and the event archive.
      - {type: volume, target: /tmp}
    networks: [store]
    restart: unless-stopped

  redis:
    image: redis:7.4-alpine
    command: [redis-server, --requirepass, "${REDIS_PASSWORD}", --appendonly, "yes", --save, "", --maxmemory-policy, noeviction]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      start_period: 10m # Replaying the append-only file of a large graph is slow.
    volumes: ["redis:/data"]
    networks: [store]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    secrets: [agcn_read_key]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?make one with openssl rand -hex 24}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

networks:
  store: {internal: true}

volumes:
  redis:
  prometheus:
  grafana:

secrets:
  agcn_read_key: {environment: AGCN_READ_KEY}
