# A Ray head, two workers and Redis on one machine. docs/clusters.md has the commands.
name: evo-ecology

x-node: &node
  image: evo-ecology
  pull_policy: never
  init: true
  restart: unless-stopped
  shm_size: 2gb
  volumes:
    - runs:/runs
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a long random string}
    EVO_REDIS_URL: redis://:${REDIS_PASSWORD:?set it to a long string of letters and digits}@redis:6379

services:
  redis:
    image: redis:7
    restart: unless-stopped
    # Nothing is saved: a run fills Redis again from its folder.
    command: [redis-server, --port, "6379", --save, "", --requirepass, "${REDIS_PASSWORD:?}"]

  head:
    <<: *node
    pull_policy: build
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: ray start --block --head --port=6380 --num-cpus=0 --dashboard-host=127.0.0.1 --dashboard-port=8265
    healthcheck:
      test: [CMD, ray, health-check, --address=head:6380]
      interval: 10s
      start_period: 60s

  worker:
    <<: *node
    command: ray start --block --address=head:6380 --num-cpus=${WORKER_CPUS:-1}
    depends_on:
      head:
        condition: service_healthy
    deploy:
      replicas: ${WORKERS:-2}
      # For GPUs, set WORKERS=1 and uncomment this: the one node then has them all.
      # resources:
      #   reservations:
      #     devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  runs:
