"""A text tokenised in remembered pieces gets the ids of a fresh tokenisation."""

import copy
import itertools
import json
import random
import re
from importlib.resources import files

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shared import shared_file
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import ByT5Tokenizer, TokenizersBackend
from vllm.renderers import TokenizeParams
from vllm.renderers.hf import tokenize_prompt
from vllm.tokenizers import get_tokenizer
from vllm.tokenizers.hf import get_cached_tokenizer, maybe_make_thread_pool

from vllm_sink.speedups import piece_tokenizer
from vllm_sink.speedups.piece_tokenizer import PieceTokenizer
from vllm_sink.speedups.text_cuts import WORD_PATTERNS, Cuts

WORDS = [
    "the",
    " cat",
    "the cat sat",
    "'s",
    " sat",
    "on",
    " ",
    "  ",
    "\n",
    "\n\n",
    ".",
    "7",
    "é",
    "e\u0301",
    "\u0301",
    "🙂",
    "İ",
    "▁",
]
WORDS += ["12,3456.7", "A\nB", "好，你。は、", "да нет", "한 글", "क़ र", ","]  # noqa: RUF001
SCRAPS = ["<", ">", "|", "<|", "|>", "[", "]", "s>", "a", "x", "<s>", "</s>", "<|a|>", "<|b|>", "[INST]"]
texts = st.lists(st.sampled_from(WORDS + SCRAPS), max_size=40).map("".join)


def split_bytes(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])


PIPELINES = {
    "gpt2": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "smollm": (None, pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])),
    "llama3": (None, split_bytes(WORD_PATTERNS[0])),
    "qwen2": (normalizers.NFC(), split_bytes(WORD_PATTERNS[1])),
    "qwen3.5": (normalizers.NFC(), split_bytes(WORD_PATTERNS[2])),
    "nemo": (None, split_bytes(WORD_PATTERNS[3])),
    "phrases": (None, split_bytes(r"[a-z ]+|.")),
    "llama2": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
    "mistral": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "bert": (
        normalizers.Sequence([normalizers.Strip(), normalizers.Lowercase()]),
        pre_tokenizers.Whitespace(),
    ),
}
FAMILIES = list(PIPELINES)


def build(family="llama3", added=(), template="<s> $A </s>", dropout=None, cls=TokenizersBackend, **kwargs):
    backend = Tokenizer(models.BPE(unk_token="?", dropout=dropout))
    backend.normalizer, backend.pre_tokenizer = PIPELINES[family]
    trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=["?", "<s>", "</s>"], show_progress=False)
    backend.train_from_iterator(["".join(WORDS), " ".join(WORDS), "<|> [INST] abx s"] * 3, trainer)
    backend.add_tokens(list(added))
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    return cls(tokenizer_object=backend, **kwargs)


@pytest.fixture(autouse=True)
def cut_wherever_possible(monkeypatch):
    monkeypatch.setattr(piece_tokenizer, "PIECE_CHARS", 1)
    monkeypatch.setattr(piece_tokenizer, "LONG_PIECE_CHARS", 1)
    monkeypatch.setattr(piece_tokenizer, "BATCH_CHARS", 12)


added_tokens = st.lists(
    st.builds(
        AddedToken,
        st.sampled_from(
            [
                "<|a|>",
                "<|b|>",
                "[INST]",
                "<|a|>x",
                "x<|b",
                "|><",
                "\n\n",
                "the",
                "<|",
                " <s",
                "e c",
                "s></s>",
                "2,3",
                "A",
            ]
        ),
        single_word=st.booleans(),
        lstrip=st.booleans(),
        rstrip=st.booleans(),
        normalized=st.booleans(),
        special=st.booleans(),
    ),
    max_size=5,
    unique_by=lambda token: token.content,
)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(added=added_tokens, turns=st.lists(texts, min_size=5, max_size=8))
def test_any_added_tokens_and_any_growing_text(family, added, turns):
    # The tokenizers library cannot match a token that its normalizer strips to nothing.
    tokenizer = build(family, [token for token in added if family != "bert" or token.content.strip()])
    if not (cuts := Cuts.of(tokenizer)):
        return
    pieces, text = PieceTokenizer(tokenizer, cuts, capacity=10_000), ""
    for turn in turns:
        text += turn
        for add_special_tokens in (False, True):
            fresh = tokenizer(text, add_special_tokens=add_special_tokens).input_ids
            assert pieces.encode(text, "a", add_special_tokens, None) == fresh


class WordSplitter:
    """The stages before the vocabulary, which could hide a wrong cut by lacking the merge across it."""

    def __init__(self, family):
        self.normalizer, self.pre_tokenizer = PIPELINES[family]

    def __call__(self, text):
        text = self.normalizer.normalize_str(text) if self.normalizer else text
        return [word for word, _ in self.pre_tokenizer.pre_tokenize_str(text)]


@pytest.mark.parametrize("family", FAMILIES[:6])
def test_every_letter_ends_its_word_at_a_gap(family):
    words, gap = WordSplitter(family), Cuts.of(build(family)).gap
    characters = "".join(map(chr, range(0xD800)))
    letters, separators = re.findall(gap.letter, characters), re.findall(gap.separator, characters)
    assert len(letters) > 30_000
    # Han and Hangul are many, and alike.
    letters = [letter for index, letter in enumerate(letters) if letter < "\u4e00" or index % 97 == 0]
    rng = random.Random(0)
    for letter, separator in itertools.product(letters, separators):
        left, right = rng.choice(WORDS) + letter, separator + rng.choice(letters) + rng.choice(WORDS)
        assert words(left + right) == words(left) + words(right)


@pytest.mark.parametrize("text", ["the cat ", "你好，", "да нет ", "12,34\n"])  # noqa: RUF001
def test_texts_of_many_scripts_are_cut(text):
    pieces, tokenised = counted(10_000)
    pieces.encode(text * 50, None, False, None)
    assert max(map(len, tokenised)) < 2 * len(text)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("template", ["$A", "<s> $A", "<s> <s> $A </s>"])
def test_truncation_spares_the_tokenizers_own_tokens(side, template):
    tokenizer = build(template=template, truncation_side=side)
    pieces = PieceTokenizer(tokenizer, Cuts.of(tokenizer), capacity=10_000)
    text = "<s>the cat</s> sat on<s> the 7 🙂</s>."
    for add_special_tokens in (False, True):
        for max_length in range(pieces.num_special_tokens + 1, 30):
            fresh = tokenizer(
                text, add_special_tokens=add_special_tokens, truncation=True, max_length=max_length
            )
            assert pieces.encode(text, None, add_special_tokens, max_length) == fresh.input_ids


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_from_a_named_side_equals_vllms(side):
    tokenizer, text = build(), "<s>the cat</s> sat on<s> the 7 🙂</s>."
    pieces = PieceTokenizer(tokenizer, Cuts.of(tokenizer), capacity=10_000)
    for length, special in itertools.product(range(3, 30), (False, True)):
        params = TokenizeParams(
            99, truncate_prompt_tokens=length, truncation_side=side, add_special_tokens=special
        )
        fresh = params.apply_post_tokenization(
            tokenizer, tokenize_prompt(tokenizer, {"prompt": text}, params)
        )
        assert pieces.encode(text, None, special, length, side) == fresh["prompt_token_ids"]


@pytest.mark.parametrize("family", FAMILIES)
def test_vllms_own_wrappers_do_not_prevent_reuse(family):
    tokenizer = build(family, [AddedToken("<|a|>", rstrip=True, normalized=False)])
    pooled = maybe_make_thread_pool(copy.copy(get_cached_tokenizer(tokenizer)))
    assert set(Cuts.of(pooled).markers) == {"<s>", "</s>", "<|a|>"}
    assert Cuts.of(pooled).between_words == (family not in ("llama2", "mistral", "bert", "phrases"))


@pytest.mark.parametrize(
    "token",
    [
        AddedToken("x<s>", normalized=False),
        AddedToken("x<s", normalized=False),
        AddedToken("<s>x", lstrip=True, normalized=False),
        AddedToken("<s>x", single_word=True, normalized=False),
    ],
)
def test_a_marker_that_another_token_can_swallow_is_not_cut_at(token):
    assert Cuts.of(build(added=[token])).markers == ("</s>",)


class Rewriting(TokenizersBackend):
    def _encode_plus(self, text, *args, **kwargs):
        return super()._encode_plus(text=text.title(), *args, **kwargs)  # noqa: B026


def with_python_stage():
    tokenizer = build()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(object())
    return tokenizer


@pytest.mark.parametrize(
    "make",
    [
        lambda: None,
        ByT5Tokenizer,
        lambda: build(dropout=0.5),
        lambda: build(split_special_tokens=True),
        lambda: build(template="$A </s> $A"),
        lambda: build(cls=Rewriting),
        with_python_stage,
    ],
)
def test_what_cannot_be_proved_is_not_reused(make):
    assert Cuts.of(make()) is None


class CountingBackend:
    def __init__(self, backend):
        self.backend, self.pieces = backend, []

    def encode_batch_fast(self, pieces, **kwargs):
        self.pieces += pieces
        return self.backend.encode_batch_fast(pieces, **kwargs)


def counted(capacity):
    tokenizer = build()
    pieces = PieceTokenizer(tokenizer, Cuts.of(tokenizer), capacity)
    pieces._backend = CountingBackend(pieces._backend)
    return pieces, pieces._backend.pieces


def test_only_new_pieces_are_tokenised_and_scopes_share_none():
    pieces, tokenised = counted(10_000)
    pieces.encode("<s>the<s>cat", "a", False, None)
    pieces.encode("<s>the<s>cat<s>sat", "a", False, None)
    assert tokenised == ["<s>the", "<s>cat", "<s>sat"]
    pieces.encode("<s>the", "b", False, None)
    assert tokenised[3:] == ["<s>the"]


def test_memory_is_bounded_and_an_oversized_piece_still_works():
    pieces, tokenised = counted(500)
    for number in range(100):
        pieces.encode(f"<s>{number}", "a", False, None)
    pieces.encode("<s>99<s>0", "a", False, None)
    assert tokenised[100:] == ["<s>0"]
    assert pieces.encode("7;" * 1000, "a", False, None) == build()("7;" * 1000).input_ids[1:-1]


def test_the_word_patterns_are_the_real_ones():
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2 import tokenization_qwen2
    from transformers.models.qwen3_5 import tokenization_qwen3_5

    tekken = json.loads((files("mistral_common") / "data/tekken_240718.json").read_bytes())
    qwens = (tokenization_qwen2.PRETOKENIZE_REGEX, tokenization_qwen3_5.PRETOKENIZE_REGEX)
    assert (TikTokenConverter().pattern, *qwens, tekken["config"]["pattern"]) == WORD_PATTERNS


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-160m"])
def test_a_real_tokenizer_on_a_novel(name):
    tokenizer, text = get_tokenizer(name), shared_file("data/news-from-nowhere.txt").read_text()
    text = text[:200_000] + text[200_000:].replace("\n\n", f"\n{tokenizer.eos_token}\n")
    cuts = Cuts.of(tokenizer)
    assert cuts.between_words
    assert PieceTokenizer(tokenizer, cuts, 10**6).encode(text, None, True, None) == tokenizer(text).input_ids
