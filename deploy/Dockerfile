# From the project's root: docker build -f deploy/Dockerfile -t hostengine .
FROM python:3.12-slim AS build
COPY pyproject.toml README.md LICENSE /source/
COPY hostengine /source/hostengine
COPY dcgmi_py /source/dcgmi_py
COPY docs/runbook.md /source/docs/
# CuPy, CUDA's libraries and NCCL, for the diagnostics, are most of the image. `--build-arg EXTRAS=` leaves them out.
ARG EXTRAS=[mndiag]
RUN python -m venv /opt/hostengine && /opt/hostengine/bin/pip install --no-cache-dir "/source${EXTRAS}"

# The image has no part of the driver. It uses the host's, through --driver-root, so that an upgrade needs no new image.
FROM python:3.12-slim
# NCCL reaches InfiniBand and RoCE through the verbs, and `mndiag` needs an MPI. Debian drops a version when it fixes it.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 openmpi-bin \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/hostengine /opt/hostengine
# Charts and the GPU Operator name these two files.
COPY hostengine/export/default-counters.csv /etc/dcgm-exporter/default-counters.csv
COPY hostengine/export/default-counters.csv /etc/dcgm-exporter/dcp-metrics-included.csv
# With `void`, NVIDIA's runtime mounts none of the driver's files, which would stay at their old version.
ENV PATH=/opt/hostengine/bin:$PATH \
    DCGM_EXPORTER_COLLECTORS=/etc/dcgm-exporter/default-counters.csv \
    NVIDIA_VISIBLE_DEVICES=void
EXPOSE 9400
HEALTHCHECK CMD ["dcgmi_py", "discovery", "-l"]
ENTRYPOINT ["hostengine"]
