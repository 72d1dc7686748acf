# One image for the operator, the sidecar and the server, on CPUs and GPUs.
#
#   docker build -t recogem:0.2.0 .
#   docker build -t recogem:0.2.0 --target prebuilt .    # takes dist/recogem
ARG RUST_IMAGE=docker.io/library/rust:1.95-bookworm
ARG PYTHON_IMAGE=docker.io/library/python:3.13-slim-bookworm
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim

FROM ${RUST_IMAGE} AS compiled
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --release --locked -p recogem && cp target/release/recogem /recogem

# All that the GPU path needs beyond the driver, which the node mounts: NVRTC with its builtins,
# and cuBLASLt. They come from NVIDIA's wheels, under NVIDIA's licence. CUDA 12's run on every
# driver from 535 on, and CUDA 13's would need 580.
FROM ${PYTHON_IMAGE} AS cuda
ARG CUDA_WHEELS="nvidia-cuda-nvrtc-cu12==12.9.86 nvidia-cublas-cu12==12.9.1.4"
RUN python3 -m pip install --no-cache-dir --no-deps --only-binary :all: --target /wheels ${CUDA_WHEELS} \
    && mkdir -p /cuda/lib \
    && cd /wheels/nvidia \
    && mv ./*/lib/libnvrtc.so.* ./*/lib/libnvrtc-builtins.so.* ./*/lib/libcublasLt.so.* /cuda/lib \
    && mv /wheels/*.dist-info /cuda

FROM ${BASE_IMAGE} AS runtime
COPY --from=cuda /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=cuda /cuda /opt/cuda
# Some clusters mount the driver under /usr/local/nvidia, and leave finding it to the image.
ENV LD_LIBRARY_PATH=/opt/cuda/lib:/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/recogem"]

FROM runtime AS prebuilt
COPY dist/recogem /usr/local/bin/recogem

FROM runtime
COPY --from=compiled /recogem /usr/local/bin/recogem
