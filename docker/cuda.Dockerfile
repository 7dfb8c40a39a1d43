# From the repository's root: docker build -f docker/cuda.Dockerfile -t dsas:0.1.0-cuda .
# The host needs NVIDIA driver 580 or later, for CUDA 13.0.
ARG RUST_IMAGE=rust:1.95.0-bookworm
ARG CUDA_IMAGE=nvidia/cuda:13.0.1-devel-ubuntu24.04
ARG RUNTIME_IMAGE=nvidia/cuda:13.0.1-runtime-ubuntu24.04

FROM ${RUST_IMAGE} AS rust

FROM ${CUDA_IMAGE} AS build
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
# There is no card to ask during a build. Code for compute capability 8.0 runs on every later one.
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH CUDA_COMPUTE_CAP=80
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY crates crates
RUN cargo build --release --locked --features cuda

FROM ${RUNTIME_IMAGE}
# The base image's release decides these versions, and a pinned one would vanish with the next security update.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner 10001 --group 10001 /models
LABEL org.opencontainers.image.description="dsas for CUDA 13.0; needs NVIDIA driver 580 or later"
COPY --from=build /source/target/release/dsas /usr/local/bin/
USER 10001:10001
# Beyond loopback the server also needs DSAS_API_KEY, or DSAS_ALLOW_ANONYMOUS.
ENV HF_HOME=/models DSAS_HOST=0.0.0.0 DSAS_DEVICE=cuda
VOLUME /models
EXPOSE 8000
# The first start downloads the model.
HEALTHCHECK --interval=10s --timeout=5s --start-period=1h \
    CMD ["sh", "-c", "curl --fail --silent --noproxy '*' http://127.0.0.1:${DSAS_PORT:-8000}/ready"]
ENTRYPOINT ["dsas"]
CMD ["serve"]
