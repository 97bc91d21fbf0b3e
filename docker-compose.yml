# Secrets come from the environment or from .env, and have no defaults. See docs/fleet.md.
name: warptune

x-broker: &broker
  WARPTUNE_BROKER: redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD}@redis:6379/0

x-warptune: &warptune
  image: warptune
  init: true
  restart: unless-stopped

x-worker: &worker
  <<: *warptune
  pull_policy: never  # it runs the image that `service` builds
  environment:
    <<: *broker
    WARPTUNE_SERVER: http://service:8000
    WARPTUNE_TOKEN: ${WARPTUNE_WORKER_TOKEN:?set WARPTUNE_WORKER_TOKEN}
    WARPTUNE_HEALTH_FILE: /tmp/heartbeat
  depends_on:
    service: {condition: service_healthy}
  stop_grace_period: 2m  # to finish the batches in hand
  healthcheck:
    test: [CMD-SHELL, 'test -n "$$(find "$$WARPTUNE_HEALTH_FILE" -mmin -1)"']
    interval: 30s
    start_period: 30s

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: warptune
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, warptune]
      interval: 5s

  # It holds only batch ids, which the service sends again, so it needs no volume.
  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set REDIS_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set REDIS_PASSWORD}
    ports: ["${WARPTUNE_BIND:-127.0.0.1}:6379:6379"]
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s

  service:
    <<: *warptune
    build: .
    pull_policy: build
    command: [serve, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *broker
      WARPTUNE_DB: postgresql://warptune:${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}@postgres:5432/warptune
      WARPTUNE_READ_TOKEN: ${WARPTUNE_READ_TOKEN:?set WARPTUNE_READ_TOKEN}
      WARPTUNE_SUBMIT_TOKEN: ${WARPTUNE_SUBMIT_TOKEN:?set WARPTUNE_SUBMIT_TOKEN}
      WARPTUNE_WORKER_TOKEN: ${WARPTUNE_WORKER_TOKEN:?set WARPTUNE_WORKER_TOKEN}
    ports: ["${WARPTUNE_BIND:-127.0.0.1}:8000:8000"]
    volumes: ["service-home:/data"]
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 5s
      start_period: 20s

  cpu-worker:
    <<: *worker
    command: [worker, --target, cpu]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    command: [worker, --target, cuda]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  database:
  service-home:
