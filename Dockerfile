# docker build -t agcn-serve .                      scores on the CPU
# docker build -t agcn-serve-cuda --target cuda .   scores on an NVIDIA GPU
# docker build -t agcn-serve-train --target train . also trains, on the CPU
# The steps are scripts in deploy/image, so that .ci/deploy can run them without Docker.
ARG PYTHON=python:3.11-slim-bookworm

FROM ${PYTHON} AS source
COPY . /source

FROM source AS build-cpu
RUN /source/deploy/image/install cpu /opt/agcn

FROM source AS build-cuda
RUN /source/deploy/image/install gpu /opt/agcn

FROM source AS build-train
RUN /source/deploy/image/install cpu,train /opt/agcn

FROM ${PYTHON} AS runtime
RUN groupadd --gid 10001 agcn && useradd --uid 10001 --gid 10001 --no-create-home --shell /usr/sbin/nologin agcn
# /dev/shm stays writable under `docker run --read-only`.
ENV PATH=/opt/agcn/bin:$PATH PYTHONUNBUFFERED=1 TMPDIR=/dev/shm
USER 10001:10001
WORKDIR /project
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=120s CMD ["/opt/agcn/bin/agcn-health"]
ENTRYPOINT ["/opt/agcn/bin/agcn-start"]
CMD ["serve", "--host", "0.0.0.0", "--config", "/project/agcn.yaml"]

FROM runtime AS cuda
# GKE mounts the driver under /usr/local/nvidia, and does not add it to the library path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64 AGCN_DEVICE=cuda
COPY --from=build-cuda /opt/agcn /opt/agcn

FROM runtime AS train
HEALTHCHECK NONE
COPY --from=build-train /opt/agcn /opt/agcn
CMD ["retrain", "--config", "/project/agcn.yaml"]

FROM runtime AS cpu
COPY --from=build-cpu /opt/agcn /opt/agcn
