# From the repository's root: docker build -f deploy/Dockerfile -t vllm-sink:local .
ARG VLLM_IMAGE=docker.io/vllm/vllm-openai:v0.36.0
FROM ${VLLM_IMAGE}

COPY pyproject.toml README.md /tmp/vllm-sink/
COPY helm/vllm-sink/Chart.yaml /tmp/vllm-sink/helm/vllm-sink/
COPY vllm_sink /tmp/vllm-sink/vllm_sink
# The image's own vLLM satisfies the requirement and stays as it is. The chart's router runs this image too.
RUN uv pip install --system --no-cache "/tmp/vllm-sink[postgres,ray]" vllm-router==0.2.0 \
    && rm -r /tmp/vllm-sink \
    && install -d -o 2000 -g 0 -m 775 /cache

ENV HOME=/home/vllm HF_HOME=/cache/huggingface VLLM_CACHE_ROOT=/cache/vllm \
    TRITON_CACHE_DIR=/cache/vllm/triton FLASHINFER_WORKSPACE_BASE=/cache/vllm/flashinfer
# The official image's `vllm` user, by number so that Kubernetes can see it is not root.
USER 2000:0
WORKDIR /home/vllm
EXPOSE 8000
ENTRYPOINT ["vllm", "serve"]
