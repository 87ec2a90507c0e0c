"""The server's settings and the request's options that a view depends on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ViewSettings:
    window: int
    cache: int
    ceiling: int
    stream_limit: int
    pin: str
    """The mode. A request that gives only a count has `none`."""
    min_pin: int
    overflow: str
    horizon: int | None
    """How far back a token can influence the answer. None where any token can."""
    recall_tokens: int
    may_truncate: bool
    """The client would rather lose history than be refused at the stream limit."""
    num_left_out: int = 0
    """Messages of a stored chat that were not loaded."""

    @property
    def most_input(self) -> int:
        """Where the server decides how much of the window input takes, it leaves a quarter for the answer."""
        return self.window - self.window // 4
