"""The view's guarantees, counted in the tokens that media become."""

import base64
import io

import cv2
import numpy as np
import pytest
from server.chatting import LENGTH_ERROR, TOOLS, ask, assistant, error_of, tool_round, usage_of, user
from support.media_models import image

from media.watching import (
    IMAGE_TOKENS,
    SYSTEM,
    WINDOW,
    as_items,
    assert_exact,
    chat,
    frames,
    picture,
    picture_url,
    pinned_text,
    text,
)

STARS = "*" * IMAGE_TOKENS
OPENING = f"<|im_start|>system\n{SYSTEM['content']}<|im_end|>\n<|im_start|>user\n"


def clip(tmp_path, num_frames):
    path = tmp_path / "clip.mp4"
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 2, (96, 64))
    for number in range(num_frames):
        writer.write(np.asarray(image(number, 64, 96)))
    writer.release()
    url = "data:video/mp4;base64," + base64.b64encode(path.read_bytes()).decode()
    return {"type": "video_url", "video_url": {"url": url}}


def test_the_pin_holds_the_openings_image_and_its_text(server):
    body = chat(server, frames(8))
    assert pinned_text(body) == f"{OPENING}{STARS}At 0?"
    assert body["usage"]["kv_evicted_tokens"] > WINDOW
    assert_exact(body, frames(8))


def test_every_route_counts_alike(server):
    def anthropic(part):
        if part["type"] == "text":
            return part
        data = part["image_url"]["url"].partition(",")[2]
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}

    messages = frames(8)
    blocks = [
        {**m, "content": list(map(anthropic, m["content"]))} if m["role"] == "user" else m for m in messages
    ]
    answers = [
        ask(server, "chat", messages),
        ask(server, "responses", as_items(messages), store=False),
        ask(server, "messages", blocks),
    ]
    counts = {tuple(usage_of(answer)[name] for name in ("prompt", "kv_pinned_tokens")) for answer in answers}
    assert len(counts) == 1
    counted = server.post("/v1/messages/count_tokens", system=SYSTEM["content"], messages=blocks[1:])
    assert counted.json()["input_tokens"] == counts.pop()[0]


def test_the_first_visible_message_counts_images(server):
    # A frame's turn takes 53 tokens, so the window holds the newest and the reply before it.
    assert chat(server, frames(8))["usage"]["kv_first_visible_message"] == 14


@pytest.mark.parametrize(("num_images", "is_served"), [(3, True), (4, False)])
def test_new_input_must_fit_the_window_with_its_images(server, num_images, is_served):
    messages = [*frames(4), assistant("Fine."), user([*map(picture, range(num_images)), text("So?")])]
    response = ask(server, "chat", messages)
    if is_served:
        assert response.status_code == 200
    else:
        assert f"the newest messages take {num_images * IMAGE_TOKENS + 24} tokens" in error_of(response)


def test_an_agents_task_stays_in_view_among_screenshots(server):
    messages = [SYSTEM, user("Hi."), assistant("Hi."), user([picture(99), text("Close this window.")])]
    for step in range(12):
        messages += tool_round([picture(step)])
    body = chat(server, messages, tools=TOOLS, tool_choice="none")
    assert pinned_text(body).endswith(f"{STARS}Close this window.")


def test_a_pin_that_is_counted_runs_to_the_end_of_an_item(server):
    start = len(pinned_text(chat(server, frames(8), options={"kv_pin": "system"})))
    count = chat(server, frames(8), options={"kv_pin": "system"})["usage"]["kv_pinned_tokens"] + 5
    body = chat(server, frames(8), options={"kv_sink_tokens": count})
    assert pinned_text(body)[start:] == STARS[:-1]
    assert_exact(body, frames(8))


@pytest.mark.parametrize("limit", range(150, 204, 9))
def test_truncation_drops_whole_items(server, limit):
    # The same new image twice: its tensors must reach the engine though the first is dropped.
    messages = [
        *frames(3),
        assistant("Fine."),
        user([picture(limit)]),
        assistant("A." * 60),
        user([picture(limit)]),
    ]
    messages += [assistant("Fine."), *frames(2, 1000 + limit)[1:]]
    body = chat(server, messages, truncate_prompt_tokens=limit)
    assert limit - IMAGE_TOKENS < len(body["prompt_token_ids"]) <= limit
    assert body["prompt_token_ids"].count(261) % (IMAGE_TOKENS - 2) == 0
    assert chat(server, messages)["usage"]["prompt_tokens"] > limit


def test_video_clips_are_evicted_too(server, tmp_path):
    turn = [user([clip(tmp_path, 4), text("So?")]), assistant("Fine.")]
    body = chat(server, [SYSTEM, *turn * 6][:-1])
    assert pinned_text(body).endswith("*So?")
    assert body["usage"]["kv_evicted_tokens"] > 2 * WINDOW


@pytest.mark.parametrize("overflow", ["history", "all"])
def test_an_item_larger_than_the_window_is_refused(server, tmp_path, overflow):
    message = error_of(ask(server, "chat", [user([clip(tmp_path, 24)])], options={"kv_overflow": overflow}))
    assert message.startswith(LENGTH_ERROR)
    assert f"more than the window of {WINDOW}" in message


def _truncated_png():
    file = io.BytesIO()
    image(1).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()[:60]).decode()


BROKEN = {
    "no image": {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGVsbG8="}},
    "no base64": {"type": "image_url", "image_url": {"url": "data:image/png;base64,???"}},
    "no encoding": {"type": "image_url", "image_url": {"url": "data:image/png,abc"}},
    "cut short": {"type": "image_url", "image_url": {"url": _truncated_png()}},
    "too thin": {"type": "image_url", "image_url": {"url": picture_url(1, 1, 900)}},
    "too many pixels": {"type": "image_url", "image_url": {"url": picture_url(1, 900, 900)}},
    "no URL": {"type": "image_url", "image_url": {"url": "a picture"}},
    "empty": {"type": "image_url", "image_url": {"url": ""}},
    "a file": {"type": "image_url", "image_url": {"url": f"file://{__file__}"}},
    "a stored name": {"type": "image_url", "image_url": {"url": "kv-stored-media:00"}},
    "an unknown uuid": {"type": "image_url", "image_url": None, "uuid": "never sent"},
    "no video": {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,aGVsbG8="}},
    "audio": {"type": "input_audio", "input_audio": {"data": "aGVsbG8=", "format": "wav"}},
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_media_are_refused_and_harm_no_other_request(server, name):
    good = picture(2000 + list(BROKEN).index(name))
    assert error_of(ask(server, "chat", [user([good, BROKEN[name]])], stream=True))
    assert error_of(server.post("/tokenize", messages=[user([good, BROKEN[name]])]))
    assert_exact(chat(server, [user([good])]), [user([good])])


def test_the_images_of_a_refused_chat_are_served_later(server):
    first, *others = (picture(3000 + number) for number in range(20))
    error_of(ask(server, "chat", [user([first, *others])]))
    assert_exact(chat(server, [user([first])]), [user([first])])


def test_a_message_of_too_many_items_is_refused_at_once(server):
    assert "more than 999 media items" in error_of(ask(server, "chat", [user([picture(0)] * 1000)]))
