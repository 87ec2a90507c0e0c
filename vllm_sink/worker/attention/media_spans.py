"""In some models, such as Gemma, an image's tokens also see those of its tokens that follow them."""

from bisect import bisect_left, bisect_right

from vllm.v1.attention.backend import CommonAttentionMetadata

# For each row of a batch, the first and the last token of each image.
Spans = dict[int, list[tuple[int, int]]]


def query_ranges(batch: CommonAttentionMetadata) -> list[range]:
    """Each row's token indices. They may be too high in a decode, which is past all images anyway."""
    ends, counts = batch.seq_lens_cpu_upper_bound.tolist(), batch.query_start_loc_cpu.diff().tolist()
    return [range(end - count, end) for end, count in zip(ends, counts, strict=False)]


def open_spans(batch: CommonAttentionMetadata) -> Spans:
    """Those in which a query of this step sees ahead. vLLM lists all of a stream's, however old."""
    spans: Spans = {}
    if batch.mm_req_doc_ranges and any(batch.mm_req_doc_ranges.values()):
        for row, queries in enumerate(query_ranges(batch)):
            listed = batch.mm_req_doc_ranges.get(row, [])
            first = bisect_right(listed, queries.start, key=lambda span: span[1])
            if found := listed[first : bisect_left(listed, queries.stop - 1, key=lambda span: span[0])]:
                spans[row] = found
    return spans
