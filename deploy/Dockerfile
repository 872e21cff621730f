# From the root of a checkout: docker build -f deploy/Dockerfile -t evo-ecology .
# torch brings its own CUDA libraries, so this image runs on GPUs too, given the NVIDIA container toolkit.

FROM python:3.11-bookworm AS build
# This stage builds microgpt's C kernel.
COPY . /source
ARG EXTRAS=buckets,huggingface
RUN python -m venv /opt/evo \
    && /opt/evo/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]"

FROM python:3.11-slim-bookworm
# KubeRay's health probes call wget, and the cluster launcher's head reaches its workers by ssh and rsync.
# torch.compile needs g++.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 evo \
    && install --directory --owner evo /runs
COPY --from=build /opt/evo /opt/evo
# KubeRay starts Ray from a login shell, which resets PATH.
RUN ln -s /opt/evo/bin/ray /opt/evo/bin/evoctl /usr/local/bin/
ENV PATH=/opt/evo/bin:$PATH RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off
USER 1000
# With this file, Ray does not ask cloud metadata addresses which provider it runs on.
RUN echo '{}' >/home/evo/ray_bootstrap_config.yaml
WORKDIR /runs
CMD ["evoctl", "--help"]
