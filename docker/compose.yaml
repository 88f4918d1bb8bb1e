# A Ray cluster of a head and two workers on this machine. docs/backends.md says how to use it.
name: hybridrl

x-node: &node
  image: hybridrl:${IMAGE:-cpu}
  init: true
  shm_size: ${SHM_SIZE:-4gb} # Ray's object store lives there.
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?Make one with openssl rand -hex 32}
    RAY_ADDRESS: head:6379
    HF_HOME: /workspace/huggingface
    HF_TOKEN:
  volumes:
    - workspace:/workspace # The working directory of every node, and so the place of the run folders.

services:
  head:
    <<: *node
    build:
      context: ..
      dockerfile: docker/Dockerfile.${IMAGE:-cpu}
    # The driver and its scoring processes run here, and no worker.
    command: ray start --block --head --port 6379 --num-cpus 0 --dashboard-host 0.0.0.0 --disable-usage-stats
    ports:
      - 127.0.0.1:8265:8265
    healthcheck:
      test: [CMD, ray, health-check, --address, "head:6379"]
      interval: 10s
      timeout: 20s
      retries: 12

  worker:
    <<: *node
    pull_policy: never # The head builds the image.
    command: ray start --block --address head:6379 --disable-usage-stats
    depends_on:
      head:
        condition: service_healthy
    deploy:
      replicas: ${WORKERS:-2}

volumes:
  workspace:
