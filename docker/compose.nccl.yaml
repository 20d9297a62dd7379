# An NCCL ring of 2 containers with a GPU each, which meet over gRPC with no server and no MPI.
# From the top of the repository:
#
#   export SLUICE_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker/compose.nccl.yaml up
#
# They verify and time the ring. To train instead, set
# RING_COMMAND="trainer --strategy allreduce --device cuda".
name: sluice-nccl

x-rank: &rank
  image: ${SLUICE_IMAGE:-sluice-cuda}
  pull_policy: never
  command: ${RING_COMMAND:-sluice check --device cuda}
  # NCCL needs more than the default 64 MiB.
  shm_size: 1gb
  # The image's check is for servers.
  healthcheck: {disable: true}

x-environment: &environment
  SLUICE_TOKEN: ${SLUICE_TOKEN:?set it to a secret for this job}
  SLUICE_ENDPOINTS: rank-0:6200,rank-1:6200

services:
  rank-0:
    <<: *rank
    # The other service uses the same image.
    build: {context: .., dockerfile: docker/Dockerfile.cuda}
    environment: {<<: *environment, SLUICE_RANK: "0"}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
  rank-1:
    <<: *rank
    environment: {<<: *environment, SLUICE_RANK: "1"}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]
