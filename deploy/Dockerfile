# From the repository's root: docker build -f deploy/Dockerfile -t vllm-sink:0.1.0 .
ARG VLLM_IMAGE=docker.io/vllm/vllm-openai:v0.36.0
FROM ${VLLM_IMAGE}

COPY pyproject.toml README.md /tmp/vllm-sink/
COPY vllm_sink /tmp/vllm-sink/vllm_sink
# The image's own vLLM satisfies the requirement and stays as it is.
RUN uv pip install --system --no-cache "/tmp/vllm-sink[postgres,ray]" \
    && rm -r /tmp/vllm-sink \
    && install -d -o 2000 -g 0 -m 775 /cache

ENV HOME=/home/vllm HF_HOME=/cache/huggingface VLLM_CACHE_ROOT=/cache/vllm
# The official image's `vllm` user, by number so that Kubernetes can see it is not root.
USER 2000:0
WORKDIR /home/vllm
EXPOSE 8000
ENTRYPOINT ["vllm", "serve"]
