import os
from pathlib import Path

# Before anything imports vLLM, torch or Triton; child processes inherit it.
os.environ.update(
    VLLM_SINK_CPU="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    TRITON_INTERPRET="1",
    PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])),
)
