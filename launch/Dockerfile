# The image for jobset.sh. From the checkout's root:
#   docker build --file=launch/Dockerfile --build-arg=ACCELERATOR=cuda --tag=IMAGE .
FROM python:3.12-slim

# cuda, cuda12 or tpu. Each brings its libraries as wheels, and the node supplies the driver.
ARG ACCELERATOR=cuda
# The extras that `jbert train --check` lists, such as "--extra tfds --extra metrics".
ARG EXTRAS=""
WORKDIR /jbert
# Without libibverbs and its drivers, NCCL falls back to TCP. Older KubeRay operators probe a pod with wget.
RUN apt-get update && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers wget && \
    rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir uv

# The dependencies come first, so that a change to the code rebuilds only a small layer.
COPY pyproject.toml uv.lock README.md LICENSE ./
RUN uv sync --no-cache --no-dev --extra "$ACCELERATOR" --extra gcs $EXTRAS --no-install-project
COPY jbert jbert
COPY configs configs
RUN uv sync --no-cache --no-dev --extra "$ACCELERATOR" --extra gcs $EXTRAS

# GKE mounts the NVIDIA driver at this path, and leaves it to the image to look there.
ENV PATH=/jbert/.venv/bin:$PATH LD_LIBRARY_PATH=/usr/local/nvidia/lib64
