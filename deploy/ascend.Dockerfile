# Piton for Ascend NPUs, on the vendor's CANN image. In the repository's folder, run:
#   docker build --file deploy/ascend.Dockerfile --build-arg CHIP=910b --tag piton-ascend .

# 910b for an A2, a3 for an A3, 950 for an A5, or 310p.
ARG CHIP=910b
ARG CANN_VERSION=9.1.0
FROM quay.io/ascend/cann:${CANN_VERSION}-${CHIP}-ubuntu22.04-py3.12

# Further options of install.sh, such as "--extras ascend,ray".
ARG INSTALL_FLAGS=""
ARG PIP_INDEX_URL=""
RUN --mount=type=bind,target=/source \
    /source/deploy/install.sh --system --extras ascend $INSTALL_FLAGS /opt/piton \
    && rm -rf /var/lib/apt/lists/*
COPY deploy/ascend-entrypoint.sh /usr/local/bin/

# The model and weight caches are in HOME, so keep that folder on a volume.
ENV PATH=/opt/piton/bin:$PATH
ENV HOME=/var/lib/piton
ENV HEALTH_URL=http://127.0.0.1:8000/health
# So that a container without its NPUs stops, and does not serve on the CPU.
ENV PITON_DEVICE=ascend
USER 10001:10001
WORKDIR /var/lib/piton
EXPOSE 8000

# The first start downloads the model.
HEALTHCHECK --start-period=60m --interval=10s --timeout=10s --retries=3 \
    CMD curl --fail --silent --show-error --noproxy '*' "$HEALTH_URL"
# tini passes SIGTERM to the server alone. Its workers must live until it has drained.
ENTRYPOINT ["tini", "--", "ascend-entrypoint.sh"]
CMD ["piton", "doctor"]
