# Sluice for CPUs. From the top of the repository:
#
#   docker build -f docker/Dockerfile -t sluice .
#   docker build -f docker/Dockerfile --target package -o dist .    # only the .deb

# Debian 12, Ubuntu 24.04 or later, or an image made from one.
ARG BASE_IMAGE=debian:12-slim

FROM ${BASE_IMAGE} AS build
WORKDIR /src
COPY run .
RUN ./run install --no-tests ccache
COPY . .
ARG SLUICE_CMAKE_ARGS
ARG SLUICE_JOBS
RUN --mount=type=cache,id=sluice-ccache,target=/ccache CCACHE_DIR=/ccache \
    SLUICE_CMAKE_ARGS="-DSLUICE_TESTS=OFF -DSLUICE_CUDA=OFF ${SLUICE_CMAKE_ARGS}" ./run package

FROM scratch AS package
COPY --from=build /src/build/*.deb /

FROM ${BASE_IMAGE}
# A mount would save this layer, but Buildah's cache does not notice when a mount's files change.
COPY --from=package / /package/
RUN apt-get update && \
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends tini /package/*.deb && \
    apt-get clean && rm -rf /package /var/lib/apt/lists/* && \
    useradd --uid 10001 --user-group --create-home sluice && \
    install -d -o sluice -g sluice /checkpoints
# A number lets Kubernetes verify runAsNonRoot.
USER 10001:10001
WORKDIR /home/sluice
EXPOSE 6170 9170
HEALTHCHECK --interval=5s --timeout=4s --start-period=5m CMD ["sluice", "health"]
# As process 1, a program with no handler of its own would ignore SIGTERM.
ENTRYPOINT ["tini", "--"]
CMD ["pserver", "--listen", "0.0.0.0:6170"]
