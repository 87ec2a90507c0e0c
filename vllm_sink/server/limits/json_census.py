"""Counts the parts of a JSON text as its chunks arrive, without parsing it."""


class JsonCensus:
    def __init__(self) -> None:
        self.objects = self.arrays = self.values = 0
        self._quotes = 0
        self._open_escape = b""
        self._is_utf8 = True

    @property
    def strings(self) -> int:
        """Keys too."""
        return self._quotes // 2

    def add(self, chunk: bytes) -> None:
        structure = self._without_strings(chunk)
        self.objects += structure.count(b"{")
        self.arrays += structure.count(b"[")
        self.values += structure.count(b",")

    def _without_strings(self, chunk: bytes) -> bytes:
        # Python also parses UTF-16 and UTF-32, in which a quote's byte may be part of another character.
        self._is_utf8 &= b"\0" not in chunk
        if not self._is_utf8:
            self._quotes += chunk.count(b'"')
            return chunk
        chunk = (self._open_escape + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if chunk.endswith(b"\\") else b""
        stretches = chunk.split(b'"')
        first_outside = self._quotes % 2
        self._quotes += len(stretches) - 1
        return b"".join(stretches[first_outside::2])
