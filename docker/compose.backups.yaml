# Makes the servers of compose.yaml a cluster with backups, and starts a spare. From the top of the
# repository:
#
#   export SLUICE_TOKEN=$(openssl rand -hex 32)
#   export COMPOSE_FILE=docker/compose.yaml:docker/compose.backups.yaml
#   docker compose up -d
#   docker compose exec pserver-0 sluice resize --add pserver-2:6170
#   docker compose kill pserver-1    # the trainers go on
#
# The containers share a host, so a folder of their volume is the arbiter.
services:
  pserver-0:
    command: --cluster /checkpoints/cluster --backups 1 --advertise pserver-0:6170 --server-index 0
  pserver-1:
    command: --cluster /checkpoints/cluster --backups 1 --advertise pserver-1:6170 --server-index 1
  pserver-2:
    extends: {file: compose.yaml, service: pserver-1}
    entrypoint: >-
      tini -- pserver --listen 0.0.0.0:6170 --metrics-listen 0.0.0.0:9170 --trainers 2
      --checkpoint-dir /checkpoints --checkpoint-every 1000
    command: --cluster /checkpoints/cluster --backups 1 --advertise pserver-2:6170
