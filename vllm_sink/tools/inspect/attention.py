"""Attention statistics of one pass over a text.

Only queries that have tokens between the sinks and the window count: earlier ones have little else to
attend to, and lose nothing under the policy.
"""

import argparse
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, DynamicCache
from transformers.utils.logging import disable_progress_bar

from vllm_sink.tools.errors import UserError
from vllm_sink.tools.loading import load_tokenizer, loading
from vllm_sink.tools.output import progress_bars
from vllm_sink.tools.processes import has_gpu
from vllm_sink.tools.text import tokenize

MIN_TOKENS = 64
# The attention weights of all layers for one chunk of queries are in memory together.
MAX_CHUNK_WEIGHTS = 2**26


@dataclass(frozen=True)
class Head:
    layer: int
    head: int
    sink_mass: float
    value_norm_ratio: float
    """The sinks' value norm, weighted by this head's attention to each, over that of the other tokens."""


@dataclass(frozen=True)
class Layer:
    layer: int
    sink_mass: float
    far_mass: float
    """Attention to the tokens that the policy would evict."""
    far_copying: float
    """Where the text repeats a pair of tokens from that far back: the weight that the first token of the
    pair puts on the earlier second one, beyond what that token gets anyway, in the layer's strongest head.
    Far mass alone would also count heads that only rest on later sinks, or that spread evenly."""
    mean_distance: float
    """Of the attention that does not go to the sinks."""
    value_norms_of_sinks: list[float]
    value_norm_of_others: float


@dataclass(frozen=True)
class Inspection:
    model: str
    num_tokens: int
    sink_tokens: int
    window: int
    sink_mass: list[list[float]]
    """By layer and head."""
    mass_by_position: list[float]
    """The mean weight that a token gets from the queries that can see it."""
    layers: list[Layer]
    sink_heads: list[Head]
    far_layers: list[int]


class Totals:
    """Sums over the counted queries, by layer and head."""

    def __init__(self, shape: tuple[int, int], tokens: torch.Tensor, sink_tokens: int, window: int) -> None:
        self.tokens, self.sink_tokens, self.window = tokens, sink_tokens, window
        self.on_sinks = torch.zeros(*shape, sink_tokens)
        self.copied, self.others, self.distance = torch.zeros(3, *shape)
        # By key.
        self.far = torch.zeros(*shape, len(tokens))
        self.by_position, self.num_viewers, self.num_far_viewers, self.num_copiers = torch.zeros(
            4, len(tokens)
        )
        self.num_queries = self.num_copies = 0

    def add(self, attentions: Iterable[torch.Tensor], start: int, stop: int) -> None:
        """Take each layer's `[1, heads, queries, keys]` weights for the queries from `start` to `stop`."""
        sinks, first = self.sink_tokens, max(start, self.sink_tokens + self.window)
        if first >= stop:
            return
        distances = torch.arange(first, stop)[:, None] - torch.arange(stop)
        is_far = (distances >= self.window) & (torch.arange(stop) >= sinks)
        sources = self._earlier_continuations(first, stop) & (distances >= 0)
        # Only where the window holds no copy of its own.
        sources &= is_far & ~(sources & ~is_far).any(1, keepdim=True)
        self.num_copies += int(sources.any(1).sum())
        self.num_queries += stop - first
        self.num_viewers[:stop] += (distances >= 0).sum(0)
        self.num_far_viewers[:stop] += is_far.sum(0)
        self.num_copiers[:stop] += sources.sum(0)
        for layer, attention in enumerate(attentions):
            weights = attention[0, :, first - start :].float().cpu()
            others = weights[..., sinks:]
            self.on_sinks[layer] += weights[..., :sinks].sum(1)
            self.far[layer, :, :stop] += (weights * is_far).sum(1)
            self.copied[layer] += weights[:, sources].sum(1)
            self.others[layer] += others.sum((1, 2))
            self.distance[layer] += (others * distances[:, sinks:]).sum((1, 2))
            self.by_position[:stop] += weights.sum(1).mean(0) / len(self.far)

    def far_copying(self) -> torch.Tensor:
        usual = self.far @ (self.num_copiers / self.num_far_viewers.clamp(min=1))
        return (self.copied - usual).clamp(min=0) / max(1, self.num_copies)

    def _earlier_continuations(self, first: int, stop: int) -> torch.Tensor:
        """`[queries, keys]`: the key is the query's next token, and follows the query's own token."""
        padded = torch.nn.functional.pad(self.tokens, (1, 1), value=-1)
        own, following = padded[first + 1 : stop + 1, None], padded[first + 2 : stop + 2, None]
        return (padded[:stop] == own) & (padded[1 : stop + 1] == following)


def measure(args: argparse.Namespace, pieces: Iterator[str]) -> Inspection:
    trust = args.trust_remote_code
    with loading(args.model):
        config = AutoConfig.from_pretrained(args.model, trust_remote_code=trust).get_text_config()
    if set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise UserError(f"{args.model} has layers other than softmax attention, which inspect cannot read.")
    limit = min(args.max_tokens, getattr(config, "max_position_embeddings", args.max_tokens))
    tokens = tokenize(pieces, load_tokenizer(args.model, trust_remote_code=trust), limit)
    window = args.window or max(1, len(tokens) // 4)
    if len(tokens) < (needed := max(MIN_TOKENS, args.sinks + window + 1)):
        if len(tokens) < limit:
            raise UserError(
                f"{args.text} is too short: it has {len(tokens)} tokens, and {needed} are needed."
            )
        raise UserError(f"These --sinks and --window need {needed} tokens, but only {limit} are read.")
    shape = config.num_hidden_layers, config.num_attention_heads
    totals = Totals(shape, torch.tensor(tokens.tolist()), args.sinks, window)
    value_norms = read(_load_model(args), totals)
    return summarise(args.model, totals, value_norms, args.top)


def _load_model(args: argparse.Namespace) -> Any:
    disable_progress_bar()
    dtype = "float32" if args.dtype == "auto" and not has_gpu() else args.dtype
    with loading(args.model):
        model = AutoModel.from_pretrained(
            args.model, dtype=dtype, attn_implementation="eager", trust_remote_code=args.trust_remote_code
        )
    try:
        return model.to("cuda" if has_gpu() else "cpu")
    except torch.OutOfMemoryError as error:
        raise UserError("The model does not fit one GPU. Set VLLM_SINK_CPU=1 to use the CPU.") from error


@torch.no_grad()
def read(model: Any, totals: Totals) -> list[torch.Tensor]:
    """Fill `totals`, and return each layer's value norms as `[KV heads, tokens]`."""
    # Made without a config, the cache keeps every token in sliding-window layers too.
    cache, tokens = DynamicCache(), totals.tokens
    chunk = max(1, MAX_CHUNK_WEIGHTS // totals.far.numel())
    with progress_bars() as bars:
        bar = bars.add_task("reading", total=len(tokens))
        for start in range(0, len(tokens), chunk):
            ids = tokens[None, start : start + chunk].to(model.device)
            output = model(ids, past_key_values=cache, use_cache=True, output_attentions=True)
            if len(getattr(output, "attentions", None) or ()) != len(cache.layers) or not cache.layers:
                raise UserError("This model does not show attention weights and values for every layer.")
            totals.add(output.attentions, start, start + ids.shape[1])
            bars.advance(bar, ids.shape[1])
    return [layer.values[0].float().norm(dim=-1).cpu() for layer in cache.layers]


def summarise(model: str, totals: Totals, value_norms: list[torch.Tensor], top: int) -> Inspection:
    sinks, num_queries = totals.sink_tokens, totals.num_queries
    sink_mass, far_copying = totals.on_sinks.sum(2) / num_queries, totals.far_copying()
    layers = [
        Layer(
            layer=layer,
            sink_mass=sink_mass[layer].mean().item(),
            far_mass=totals.far[layer].sum(1).mean().item() / num_queries,
            far_copying=far_copying[layer].max().item(),
            mean_distance=(totals.distance[layer].sum() / totals.others[layer].sum()).item(),
            value_norms_of_sinks=norms[:, :sinks].mean(0).tolist(),
            value_norm_of_others=norms[:, sinks:].mean().item(),
        )
        for layer, norms in enumerate(value_norms)
    ]
    strongest = sink_mass.flatten().argsort(descending=True, stable=True)[:top].tolist()
    num_heads = sink_mass.shape[1]
    heads = [_head(index // num_heads, index % num_heads, totals, value_norms) for index in strongest]
    reaching = [layer for layer in layers if layer.far_mass]
    far_layers = sorted(reaching, key=lambda layer: (-layer.far_copying, -layer.far_mass))
    return Inspection(
        model=model,
        num_tokens=len(totals.by_position),
        sink_tokens=sinks,
        window=totals.window,
        sink_mass=sink_mass.tolist(),
        mass_by_position=(totals.by_position / totals.num_viewers).tolist(),
        layers=layers,
        sink_heads=heads,
        far_layers=[layer.layer for layer in far_layers[:top]],
    )


def _head(layer: int, head: int, totals: Totals, value_norms: list[torch.Tensor]) -> Head:
    weights, sinks = totals.on_sinks[layer, head], totals.sink_tokens
    norms = value_norms[layer][head * len(value_norms[layer]) // totals.far.shape[1]]
    ratio = (weights @ norms[:sinks] / weights.sum() / norms[sinks:].mean()).nan_to_num()
    return Head(layer, head, weights.sum().item() / totals.num_queries, ratio.item())
