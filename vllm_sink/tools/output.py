"""Tables, JSON, progress bars and pictures. Results go to standard output, all else to standard error."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from matplotlib.ticker import Formatter

NO_MATPLOTLIB = "pictures need matplotlib, which the plot extra installs: pip install '.[plot]' in a clone"

# No markup: paths, model names and generated text are printed as they are.
console = Console(markup=False, highlight=False, emoji=False)
status_console = Console(markup=False, highlight=False, emoji=False, stderr=True)


def say(text: str) -> None:
    """Print a result without breaking lines, so that a command in it can be copied."""
    console.print(text, soft_wrap=True)


def note(text: str) -> None:
    status_console.print(text, soft_wrap=True, style="dim")


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first column is aligned left and the others right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, column in enumerate(columns):
        table.add_column(column, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console.print(title, style="bold", soft_wrap=True)
    console.print(table, "")


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2, allow_nan=False))


def progress_bars(transient: bool = False) -> Progress:
    """Transient bars vanish when they end, so they are shown only on a terminal."""
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=status_console,
        refresh_per_second=2,
        transient=transient,
        disable=transient and not status_console.is_terminal,
    )


def can_draw() -> bool:
    return find_spec("matplotlib") is not None


def drawing_if_possible(draw: Callable[..., None]) -> Callable[..., None]:
    """A server's install has no matplotlib. There a command still prints its results."""

    @functools.wraps(draw)
    def draw_or_explain(*args: object) -> None:
        if can_draw():
            draw(*args)
        else:
            note(f"No picture was saved: {NO_MATPLOTLIB}")

    return draw_or_explain


def percent_text(share: float) -> str:
    """A limit as the user gave it, without rounding."""
    return f"{100 * share:g}%"


def percent_format() -> "Formatter":
    from matplotlib.ticker import PercentFormatter

    return PercentFormatter(1)


@contextmanager
def figure(path: Path, width: float, height: float) -> Iterator["Figure"]:
    """A figure of that many inches, saved to `path` when the block ends."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    style = {
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlelocation": "left",
        "axes.titlesize": 11,
        "legend.frameon": False,
        "text.parse_math": False,
    }
    with rc_context(style):
        drawing = Figure(figsize=(width, height), dpi=100, layout="constrained")
        yield drawing
        drawing.savefig(path)
    note(f"Saved {path}")
