"""The census of a JSON text equals a count of what it parses to, wherever its chunks end."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_sink.server.limits.json_census import JsonCensus

texts = st.text('"\\{[,a\n∀', max_size=8)
documents = st.recursive(
    texts | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=20
)


def counts_of(value):
    if isinstance(value, list | dict):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        own = Counter(
            {"objects" if isinstance(value, dict) else "arrays": 1, "values": max(len(value) - 1, 0)}
        )
        return sum(map(counts_of, parts), own)
    return Counter(strings=isinstance(value, str))


def census_of(data, chunk_size):
    census = JsonCensus()
    for start in range(0, len(data), chunk_size):
        census.add(data[start : start + chunk_size])
    return Counter({name: getattr(census, name) for name in ("objects", "arrays", "strings", "values")})


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(documents, st.integers(1, 9), st.booleans())
def test_the_counts_are_exact(document, chunk_size, ensure_ascii):
    data = json.dumps(document, ensure_ascii=ensure_ascii).encode()
    assert census_of(data, chunk_size) == counts_of(document)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_another_encoding_hides_nothing(encoding):
    document = ["∀", *[{}] * 100]
    assert census_of(json.dumps(document, ensure_ascii=False).encode(encoding), 7) >= counts_of(document)
