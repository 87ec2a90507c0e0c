"""From a chat and the settings to the messages to render and the pin."""

from dataclasses import replace

from vllm_sink.server.view.chat import USER, Chat
from vllm_sink.server.view.clip import clip_inputs
from vllm_sink.server.view.history import cut_to_stream_limit, keep_recent_reminders
from vllm_sink.server.view.recall import Recaller, recall
from vllm_sink.server.view.ruler import Unmeasurable
from vllm_sink.server.view.selection import Selection
from vllm_sink.server.view.settings import ViewSettings
from vllm_sink.server.view.task import pin_task
from vllm_sink.server.view.view import View


def choose_view(chat: Chat, settings: ViewSettings, recaller: Recaller) -> View:
    try:
        if settings.overflow == "none":
            return _view(chat, _pin_start(chat, settings), settings)
        view = _with_cuts(chat, settings)
        if view.is_changed and view.fits_cache_whole:
            return _without_cuts(view)
        note = (
            recall(view.selection, settings, recaller) if settings.recall_tokens and view.pin_fits else None
        )
        return replace(view, note=note) if note else view
    except Unmeasurable:
        whole = Selection(chat, pinned=(), rest=chat.num_standing)
        return View(chat, whole, settings, settings.min_pin if settings.pin == "none" else None)


def opening_of(sent: Chat, settings: ViewSettings) -> Selection:
    chat = _clipped(sent, settings) if settings.overflow == "clip" else sent
    # Reminders are history, so they get the room that the opening and the task leave.
    return _pin_start(chat, settings, first_reminder=len(chat))


def _with_cuts(sent: Chat, settings: ViewSettings) -> View:
    selection = opening_of(sent, settings)
    if settings.pin != "none" and selection.pin > settings.ceiling:
        # It is served only while nothing is evicted, so there is no more to decide.
        return _view(sent, selection, settings)
    if settings.pin == "auto":
        selection = pin_task(selection, settings)
    view = _view(sent, keep_recent_reminders(selection, settings), settings)
    assert view.pin is not None
    cut = cut_to_stream_limit(view.selection, view.pin, settings)
    return replace(view, selection=cut[0], seam=cut[1]) if cut else view


def _without_cuts(view: View) -> View:
    """A chat that fits the cache gets stock vLLM's tokens. Its task stays pinned, for a long answer."""
    chat, settings, end = view.sent, view.settings, view.selection.rest
    through_task = Selection(chat, pinned=range(chat.num_standing, end), rest=end)
    is_pinned = settings.pin == "auto" and view.seam is None and through_task.pin <= settings.ceiling
    return _view(chat, through_task if is_pinned else _pin_start(chat, settings), settings)


def _view(sent: Chat, selection: Selection, settings: ViewSettings) -> View:
    return View(
        sent, selection, settings, max(settings.min_pin, 0 if settings.pin == "none" else selection.pin)
    )


def _pin_start(chat: Chat, settings: ViewSettings, first_reminder: int = 0) -> Selection:
    """What the mode pins first. To fit the ceiling, `auto` gives up the user's part, then a greeting."""
    ends = [chat.num_standing]
    if chat.asks and settings.pin == "task":
        ends = [chat.kinds.index(USER) + 1]
    elif chat.asks and settings.pin == "auto":
        ends = sorted({chat.asks[0].end, chat.asks[0].start, chat.num_standing}, reverse=True)
    *wanted, least = (
        Selection(chat, range(chat.num_standing, end), end, first_reminder=first_reminder) for end in ends
    )
    return next((selection for selection in wanted if selection.pin <= settings.ceiling), least)


def _clipped(chat: Chat, settings: ViewSettings) -> Chat:
    """What is pinned needs no room in the window."""
    start = _pin_start(chat, settings, first_reminder=len(chat))
    return clip_inputs(chat, (run for run in chat.inputs if run.stop > start.rest), settings)
