"""Serves a turn of a stored chat: load its history, let vLLM answer, and commit before saying so."""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from fastapi import HTTPException
from openai.types.responses import ResponseErrorEvent
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest, ResponsesResponse
from vllm.entrypoints.serve.engine.protocol import ErrorResponse

from vllm_sink.server.report import reports_of
from vllm_sink.server.store.chats import Chats, Place, Turn
from vllm_sink.server.store.items import (
    FORGED_MEDIA,
    TOOL_TYPES,
    as_input,
    names_stored_media,
    new_id,
    output_item,
    sent_items,
)
from vllm_sink.server.store.stored_chat import Carry, LoadAgain, StoredChat


class StoredTurn:
    def __init__(
        self, chats: Chats, renderer: Any, api_key: str, request: ResponsesRequest, body: bytes
    ) -> None:
        self._chats, self._renderer, self._api_key, self._request = chats, renderer, api_key, request
        # Parsing has changed the request's input, and left parts of it as iterators.
        self._body = json.loads(body)
        self._inputs = sent_items(self._body["input"])
        self._conversation = self._conversation_id(self._body.pop("conversation", None))
        self._is_stored = request.store is not False
        self._place: Place
        self._stored: StoredChat

    async def serve(self, answer: Callable[[ResponsesRequest], Awaitable[Any]]) -> Any:
        self._check()
        self._place = await self._chats.database.run(self._find_place)
        result = await self._answer(answer)
        if isinstance(result, ErrorResponse):
            return result
        if not isinstance(result, ResponsesResponse):
            return self._stream(result)
        await self._commit(self._labelled(result))
        return result

    def _conversation_id(self, given: Any) -> str | None:
        name = given.get("id") if isinstance(given, dict) else given
        if given is not None and not isinstance(name, str):
            self._refuse("conversation must be an id, or an object with an id.", "conversation")
        return name

    def _check(self) -> None:
        request = self._request
        if self._conversation is not None and request.previous_response_id is not None:
            self._refuse("Send conversation or previous_response_id, not both.", "conversation")
        if names_stored_media(self._inputs):
            self._refuse(FORGED_MEDIA, "input")
        if request.background:
            self._refuse("--kv-session-store does not run responses in the background.", "background")
        if request.previous_input_messages:
            problem = (
                "previous_input_messages cannot be part of a stored chat. Send store: false, or use input."
            )
            self._refuse(problem, "previous_input_messages")

    def _find_place(self) -> Place:
        if self._conversation is not None:
            place = self._chats.conversation(self._api_key, self._conversation)
        elif (previous := self._request.previous_response_id) is not None:
            place = self._chats.response(self._api_key, previous)
        else:
            return self._chats.new_chat()
        place.check_salt(self._request.cache_salt)
        if place.is_in_conversation and self._conversation is None:
            problem = f"That response is part of a conversation. Continue it with conversation: {place.chat}."
            self._refuse(problem, "previous_response_id")
        return place

    async def _answer(self, answer: Callable[[ResponsesRequest], Awaitable[Any]]) -> Any:
        carry, has_started_over = Carry(**self._place.carry or {}), False
        while True:
            try:
                request = await self._chats.database.run(self._with_history, carry)
                result = await answer(request)
                self._request._kv_reports = reports_of(request)
                return result
            except LoadAgain:
                carry = self._stored.next_carry
                if not carry.num_seen and has_started_over:
                    raise
                has_started_over |= not carry.num_seen

    def _with_history(self, carry: Carry) -> ResponsesRequest:
        """The request as a client would send it that kept the history itself."""
        self._stored = stored = StoredChat(self._place.transcript, carry, self._inputs)
        if not stored.items:
            self._refuse("There is no input to answer.", "input")
        if len(stored.items) > (limit := 2 * self._renderer.sizes.input_items):
            problem = f"This turn depends on more than {limit} items of its chat, the limit of this server."
            self._renderer.admission.refuse_length("too_large", problem)
        if any(item.get("type") in TOOL_TYPES for item in stored.items):
            request = ResponsesRequest.model_validate({**self._body, "input": stored.items})
        else:
            request = self._request.model_copy(update={"input": as_input(stored.items)})
        request.model_extra.pop("conversation", None)
        request.previous_response_id, request.store = None, False
        # Whoever knows the id of a stored response can ask for it, so the client does not choose it.
        request.request_id = new_id("resp")
        request._kv_stored, request._kv_body = stored, {}
        return request

    async def _stream(self, events: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
        async with aclosing(events):
            async for event in events:
                if event.type in ("response.created", "response.in_progress"):
                    self._labelled(event.response)
                elif event.type in ("response.completed", "response.incomplete"):
                    try:
                        await self._commit(self._labelled(event.response))
                    except HTTPException as error:
                        event = _error_event(error, event.sequence_number)
                yield event

    def _labelled(self, response: ResponsesResponse) -> ResponsesResponse:
        response.previous_response_id = self._request.previous_response_id
        response.store = self._is_stored
        if self._conversation is not None:
            response.conversation = {"id": self._conversation}
        return response

    async def _commit(self, response: ResponsesResponse) -> None:
        if self._is_stored:
            await self._chats.database.run(self._add_turn, response)

    def _add_turn(self, response: ResponsesResponse) -> None:
        outputs = list(map(output_item, response.output))
        body, carry = response.model_dump(mode="json", by_alias=True), asdict(self._stored.next_carry)
        turn = Turn(self._api_key, self._request.cache_salt, self._inputs, outputs, carry, body)
        self._chats.add_turn(self._place, turn)

    def _refuse(self, message: str, parameter: str) -> None:
        self._renderer.admission.refuse("bad_argument", message, parameter)


def _error_event(error: HTTPException, sequence_number: int) -> ResponseErrorEvent:
    """The official clients raise on an event that has an `error`."""
    fields = {"code": str(error.status_code), "message": error.detail}
    return ResponseErrorEvent(type="error", sequence_number=sequence_number, error=fields, **fields)
