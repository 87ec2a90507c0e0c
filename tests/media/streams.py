"""Offline prompts with media, and their comparison with the oracle."""

from dataclasses import dataclass

import torch
from support.engine import sampling_params, to_result
from support.media_models import FAMILIES, image, sound, video
from support.media_oracle import followed_by, media_logprobs, processed

_MAKERS = {"image": image, "video": video, "audio": sound}


@dataclass(frozen=True)
class Stream:
    text: str
    media: dict

    @classmethod
    def of(cls, family, num_items, opening="Watch this:", ending="So?", first_seed=0):
        """Items of each kind in turn, with texts of several lengths between, so that no edge is special."""
        marks, text, media = FAMILIES[family].marks, opening, {}
        for seed in range(first_seed, first_seed + num_items):
            kind = list(marks)[seed % len(marks)]
            media.setdefault(kind, []).append(_MAKERS[kind](seed))
            text += marks[kind] + f"item{seed}..."[: 2 + seed % 7]
        return cls(text + ending, media)


def _generate(llm, streams, pin, sampling):
    def vllm_form(kind, item):
        return (item[0], {**item[1], "do_sample_frames": False}) if kind == "video" else item

    prompts = [
        {
            "prompt": stream.text,
            "multi_modal_data": {
                kind: [vllm_form(kind, x) for x in items] for kind, items in stream.media.items()
            },
        }
        for stream in streams
    ]
    return list(map(to_result, llm.generate(prompts, sampling_params(pin, **sampling), use_tqdm=False)))


def generate(engine, *streams, pin=None, **sampling):
    # A random model could otherwise write an item's token, for which the oracle has no item.
    return engine.call(_generate, streams, pin, {"allowed_token_ids": list(range(3, 259)), **sampling})


def errors(model, stream, result, pin, window, **options):
    inputs = processed(model, stream.text, stream.media)
    assert inputs["input_ids"][0].tolist() == result.prompt
    rows = media_logprobs(model, followed_by(inputs, result.output[:-1]), pin, window, **options)
    expected = rows.gather(1, torch.tensor(result.token_ids[1:])[:, None])[:, 0]
    reported = torch.tensor(result.prompt_logprobs + result.output_logprobs)
    return (reported - expected[-len(reported) :]).abs()


def error(*arguments, **options):
    return errors(*arguments, **options).max().item()


def _count_encoded(worker):
    model = worker.get_model()
    if not hasattr(model, "num_encoded"):
        embed, model.num_encoded = model.embed_multimodal, 0

        def counting(**inputs):
            model.num_encoded += len(outputs := embed(**inputs))
            return outputs

        model.embed_multimodal = counting
    count, model.num_encoded = model.num_encoded, 0
    return count


def take_num_encoded(engine):
    """Items that the encoder has run on since the last call."""
    return engine.call(lambda llm: llm.collective_rpc(_count_encoded))[0]


def forget_all(engine):
    engine.call(
        lambda llm: (llm.reset_prefix_cache(), llm.reset_mm_cache(), llm.llm_engine.reset_encoder_cache())
    )
