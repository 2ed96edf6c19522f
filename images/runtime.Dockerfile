# Fetches an agent runtime's wheel on a host that has no pip. Atoll builds this, copies the wheel out
# and checks it against its pinned checksum.
ARG BASE=python:3-slim
FROM ${BASE}
ARG PIP_INDEX_URL
ARG PIP_ARGUMENTS
COPY ca.pem /ca.pem
RUN python3 -m pip download --cert /ca.pem --dest /wheel ${PIP_ARGUMENTS}
