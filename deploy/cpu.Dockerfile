# Piton for x86-64 and Arm CPUs. In the repository's folder, run:
#   docker build --file deploy/cpu.Dockerfile --tag piton .
FROM docker.io/library/debian:12-slim

# Further options of install.sh, such as "--extras mooncake".
ARG INSTALL_FLAGS=""
ARG PIP_INDEX_URL=""
RUN --mount=type=bind,target=/source \
    /source/deploy/install.sh --system $INSTALL_FLAGS /opt/piton && rm -rf /var/lib/apt/lists/*

# The model and weight caches are in HOME, so keep that folder on a volume.
ENV PATH=/opt/piton/bin:$PATH
ENV HOME=/var/lib/piton
ENV HEALTH_URL=http://127.0.0.1:8000/health
USER 10001:10001
WORKDIR /var/lib/piton
EXPOSE 8000

# The first start downloads the model.
HEALTHCHECK --start-period=30m --interval=10s --timeout=10s --retries=3 \
    CMD curl --fail --silent --show-error --noproxy '*' "$HEALTH_URL"
# tini passes SIGTERM to the server alone. Its workers must live until it has drained.
ENTRYPOINT ["tini", "--"]
CMD ["piton", "doctor"]
