# One image for the operator, the agent and the trainers' init container. It builds as it is on arm64 and amd64.
ARG BASE=docker.io/library/python:3.12-slim

FROM ${BASE} AS build
WORKDIR /src
COPY pyproject.toml README.md LICENSE requirements-dev.txt ./
COPY operator operator
RUN python3 -m venv /opt/relight \
    && /opt/relight/bin/pip install --no-cache-dir --constraint requirements-dev.txt . \
    && /opt/relight/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
LABEL org.opencontainers.image.title="Relight" \
      org.opencontainers.image.description="A Kubernetes operator for self-healing PyTorch training jobs" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /opt/relight /opt/relight
ENV PATH=/opt/relight/bin:/usr/local/bin:/usr/bin:/bin \
    PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["relight"]
CMD ["--help"]
