"""Compares the attention metadata of each graph replay with that of the graph's capture.

A replay runs no Python. Its kernels read the tensors that the capture saw, and keep every choice that the
host made then. vLLM still builds new metadata before each replay. That is right only if it refills those
tensors in the same layout, and would have led to the same choices.
"""

import torch
from vllm.v1.worker.utils import AttentionGroup

from null_device import device
from null_device.wrapping import wrap


def layout_of(value, path="metadata"):
    """All that a graph may take from `value`, by path: where its tensors lie, and its plain values."""
    if isinstance(value, torch.Tensor):
        if not value.is_cuda:
            return {}
        return {path: f"{value.dtype}{list(value.shape)} by {value.stride()} at {value.data_ptr():#x}"}
    if hasattr(value, "_asdict") or hasattr(value, "__dataclass_fields__"):
        fields = value._asdict() if hasattr(value, "_asdict") else _attributes(value)
        layouts = [layout_of(field, f"{path}.{name}") for name, field in fields.items()]
        return {key: entry for layout in layouts for key, entry in layout.items()}
    return {path: value}


def _attributes(value):
    """Those that were added to a dataclass too, unless it has slots."""
    return {name: getattr(value, name) for name in getattr(value, "__dict__", value.__dataclass_fields__)}


def differences(captured, replayed):
    for path in sorted(captured.keys() | replayed.keys()):
        before, now = captured.get(path), replayed.get(path)
        # A kernel that was planned for longer sequences serves shorter ones.
        is_within_bound = path.endswith(".max_seq_len") and now <= before
        if before != now and not is_within_bound:
            yield f"{path} was {before}, and is {now}"


class ReplayChecker:
    def __init__(self):
        # Layouts by layer: those built and not yet used, and those that each graph has captured.
        self._built = {}
        self._captured = {}
        self._capturing = {}

    def install(self):
        wrap(AttentionGroup, "build_metadata", self._keep_built)
        wrap(torch.cuda.CUDAGraph, "capture_end", self._keep_captured)
        wrap(torch.cuda.CUDAGraph, "replay", self._compare)

    def note_attention(self, layer_name, metadata):
        if torch.cuda.is_current_stream_capturing():
            self._capturing[layer_name] = layout_of(metadata)
        self._built.pop(layer_name, None)

    def _keep_built(self, build, group, *args, **kwargs):
        metadata = build(group, *args, **kwargs)
        self._built.update(dict.fromkeys(group.layer_names, layout_of(metadata)))
        return metadata

    def _keep_captured(self, capture_end, graph):
        self._captured[id(graph)], self._capturing = self._capturing, {}
        return capture_end(graph)

    def _compare(self, replay, graph):
        for layer_name, captured in self._captured[id(graph)].items():
            if layer_name not in self._built:
                # A graph of several draft steps refills its own metadata.
                continue
            device.write(f"replay {layer_name}")
            for difference in differences(captured, self._built.pop(layer_name)):
                device.write(f"mismatch {layer_name}: {difference}")
        return replay(graph)
