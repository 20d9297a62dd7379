# 2 servers and 2 trainers. From the top of the repository:
#
#   export SLUICE_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker/compose.yaml up
#
# SLUICE_DATA names a folder that the trainers see as /data, and TRAINER_FLAGS gives their flags.
# Without those they train on a generated click log.
name: sluice

x-process: &process
  image: ${SLUICE_IMAGE:-sluice}
  pull_policy: never
  # A process that starts again goes on from the last checkpoint.
  restart: on-failure:3
  read_only: true
  cap_drop: [ALL]

x-environment: &environment
  SLUICE_TOKEN: ${SLUICE_TOKEN:?set it to a secret for this job}
  SLUICE_SERVERS: pserver-0:6170,pserver-1:6170
  SLUICE_WORLD: "2"
  # With --strategy hybrid, the trainers ask for the checkpoints.
  SLUICE_CHECKPOINT_EVERY: "1000"

x-pserver: &pserver
  <<: *process
  environment: *environment
  entrypoint: >-
    tini -- pserver --listen 0.0.0.0:6170 --metrics-listen 0.0.0.0:9170 --trainers 2
    --server-count 2 --checkpoint-dir /checkpoints --checkpoint-every 1000
  # A job's servers share one folder.
  volumes: [checkpoints:/checkpoints]
  # Time to write a checkpoint after SIGTERM.
  stop_grace_period: 2m

x-trainer: &trainer
  <<: *process
  command: trainer ${TRAINER_FLAGS:-}
  volumes: ["${SLUICE_DATA:-.}:/data:ro"]
  # The image's check is for servers.
  healthcheck: {disable: true}
  depends_on:
    pserver-0: {condition: service_healthy}
    pserver-1: {condition: service_healthy}

services:
  pserver-0:
    <<: *pserver
    # The other services use the same image.
    build: {context: .., dockerfile: docker/Dockerfile}
    command: --server-index 0
  pserver-1:
    <<: *pserver
    command: --server-index 1
  trainer-0:
    <<: *trainer
    environment: {<<: *environment, SLUICE_RANK: "0"}
  trainer-1:
    <<: *trainer
    environment: {<<: *environment, SLUICE_RANK: "1"}

volumes:
  checkpoints:
