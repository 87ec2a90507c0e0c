"""Random-weight models with a chat tokenizer that spends one token on each byte."""

import atexit
import functools
import json
import random
import shutil
import tempfile

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
VOCAB_SIZE = 320
CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DEFAULTS = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    # Large enough that attention is far from uniform, so that a wrong key or position shows.
    "initializer_range": 0.15,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "pad_token_id": 0,
    "eos_token_id": 2,
}


def random_tokens(length, seed=0):
    """Ids of ordinary tokens."""
    return random.Random(seed).choices(range(len(SPECIAL_TOKENS), len(SPECIAL_TOKENS) + 256), k=length)


def byte_tokenizer(chat_template=CHAT_TEMPLATE):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"<unused{index}>" for index in range(len(tokens), VOCAB_SIZE)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=chat_template,
    )


def tiny_model(model_type="llama", *, seed=0, chat_template=CHAT_TEMPLATE, **config):
    """The folder of a float32 model; `config` overrides `DEFAULTS`."""
    return _build(model_type, seed, chat_template, json.dumps({**DEFAULTS, **config}))


@functools.cache
def _build(model_type, seed, chat_template, config_json):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = tempfile.mkdtemp(prefix=f"tiny-{model_type}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **json.loads(config_json))
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    byte_tokenizer(chat_template).save_pretrained(folder)
    return folder
