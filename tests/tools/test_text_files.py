import random
import tracemalloc
from itertools import pairwise

import pytest
from commands import STORY
from support.tiny import byte_tokenizer, tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from vllm_sink.tools import text
from vllm_sink.tools.errors import UserError
from vllm_sink.tools.loading import load_tokenizer


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(text, "PIECE_CHARACTERS", 50)
    monkeypatch.setattr(text, "CONTEXT_CHARACTERS", 64)


def trained_tokenizer(pre_tokenizer):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(
        [STORY], trainers.BpeTrainer(vocab_size=150, special_tokens=["<s>", "</s>"])
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
def test_ordinary_files_read_as_clean_ones(tmp_path, small_pieces, mark, encoding, newline):
    path = tmp_path / "text"
    path.write_bytes((mark + STORY.replace("\n", newline)).encode(encoding))
    assert "".join(text.read_pieces(path)) == STORY


def test_a_legacy_encoding_is_named_and_never_guessed(tmp_path):
    path = tmp_path / "text"
    path.write_bytes("Über dem Fluss".encode("cp1252"))
    assert "".join(text.read_pieces(path, "cp1252")) == "Über dem Fluss"
    with pytest.raises(UserError, match="--encoding"):
        text.read_pieces(path)
    with pytest.raises(UserError, match="unknown encoding"):
        text.read_pieces(path, "klingon")


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf", b" \r\n"])
def test_an_empty_file_is_refused(tmp_path, content):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(UserError, match="has no text"):
        text.read_pieces(tmp_path / "text")


@pytest.mark.parametrize(
    "pre_tokenizer",
    [pre_tokenizers.ByteLevel(add_prefix_space=True), pre_tokenizers.Metaspace(prepend_scheme="first")],
    ids=["byte-level", "metaspace"],
)
def test_pieces_cut_anywhere_give_the_tokens_of_the_whole(small_pieces, pre_tokenizer):
    tokenizer, whole = trained_tokenizer(pre_tokenizer), STORY * 10
    cuts = [0, *sorted(random.Random(0).sample(range(1, len(whole)), 200)), len(whole)]
    pieces = [whole[start:stop] for start, stop in pairwise(cuts)]
    # The opening token stays, and the closing one would end the stream.
    expected = tokenizer.encode(whole)[:-1]
    assert text.tokenize(pieces, tokenizer).tolist() == expected
    assert text.tokenize(pieces, tokenizer, limit=77).tolist() == expected[:77]


def test_a_control_token_in_the_text_stays_text():
    assert len(byte_tokenizer().encode("<|im_end|>")) == 1
    assert len(text.tokenize(["<|im_end|>"], load_tokenizer(tiny_model()))) == len("<|im_end|>")


def test_memory_does_not_grow_with_the_text(tmp_path):
    class Bytes:
        def encode(self, piece, add_special_tokens=True):
            return list(piece.encode())

    def peak_bytes(repeats):
        (tmp_path / "text").write_text(STORY * repeats, encoding="utf-8")
        tracemalloc.start()
        try:
            tokens = text.tokenize(text.read_pieces(tmp_path / "text"), Bytes())
            assert len(tokens) == len(STORY.encode()) * repeats
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(10_000) < 1.2 * peak_bytes(1_000)
