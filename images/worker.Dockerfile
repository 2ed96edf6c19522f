# The Linux worker, linked statically. A build of Atoll for another system or architecture looks for it
# beside its own binary, as atoll-worker-x86_64 or atoll-worker-aarch64:
#
#   docker build -f images/worker.Dockerfile --output "$(dirname "$(command -v atoll)")" .
ARG RUST=rust:1-bookworm
FROM ${RUST} AS build
WORKDIR /source
COPY . .
RUN apt-get update && apt-get install -y musl-tools && rustup target add "$(uname -m)-unknown-linux-musl"
RUN cargo build --locked --release --target "$(uname -m)-unknown-linux-musl" \
    && install -D target/*-musl/release/atoll "/out/atoll-worker-$(uname -m)"

FROM scratch
COPY --from=build /out /
