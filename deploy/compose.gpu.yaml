# docker compose -f compose.yaml -f compose.gpu.yaml up
x-gpu: &gpu
  image: dsas:0.1.0-cuda
  environment:
    DSAS_MODEL: ${DSAS_MODEL:-Qwen/Qwen2.5-7B-Instruct}
    # The driver keeps the kernels that it compiles for the card here.
    CUDA_CACHE_PATH: /models/cuda-cache
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

services:
  dsas:
    <<: *gpu
    build: {dockerfile: docker/cuda.Dockerfile}
  # Replicas share the first card, so set DSAS_CACHE_SIZE for all of them to fit.
  replica: *gpu
