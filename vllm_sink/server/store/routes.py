"""The routes that read and delete stored responses, and those of conversations."""

import json
from http import HTTPStatus
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from pydantic import BaseModel, Field, StringConstraints, ValidationError
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.openai.responses.utils import construct_chat_messages_with_tool_call

from vllm_sink.server.store.chats import Chats, Place, input_of
from vllm_sink.server.store.items import FORGED_MEDIA, Item, as_listed, encode, names_stored_media
from vllm_sink.server.store.transcript import Transcript

MAX_PAGE_BYTES = 2**24

router = APIRouter(prefix="/v1")

Metadata = Annotated[
    dict[Annotated[str, StringConstraints(max_length=64)], Annotated[str, StringConstraints(max_length=512)]],
    Field(max_length=16),
]


class NewItems(BaseModel):
    items: Annotated[list[Item], Field(fail_fast=True)]


class NewMetadata(BaseModel):
    metadata: Metadata | None


class NewConversation(BaseModel):
    items: Annotated[list[Item], Field(fail_fast=True)] | None = None
    metadata: Metadata | None = None


class Paging(BaseModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


def api_key_of(request: Request) -> str:
    """It counts even where the server checks none, as behind a gateway."""
    header = request.headers.get("authorization", "")
    scheme, _, token = header.partition(" ")
    return token if scheme.lower() == "bearer" else header


async def _chats(request: Request) -> Chats:
    return request.app.state.kv_chats


Store = Annotated[Chats, Depends(_chats)]


async def _response(response_id: str, request: Request, chats: Store) -> Place:
    return await chats.database.run(chats.response, api_key_of(request), response_id)


async def _conversation(conversation_id: str, request: Request, chats: Store) -> Place:
    return await chats.database.run(chats.conversation, api_key_of(request), conversation_id)


StoredResponse = Annotated[Place, Depends(_response)]
Conversation = Annotated[Place, Depends(_conversation)]


@router.get("/responses/{response_id}")
async def retrieve_response(chats: Store, place: StoredResponse, stream: bool = False) -> Response:
    if stream:
        raise HTTPException(HTTPStatus.BAD_REQUEST, "A stored response cannot be streamed again.")
    return Response(await chats.database.run(chats.response_body, place), media_type="application/json")


@router.delete("/responses/{response_id}")
async def delete_response(chats: Store, place: StoredResponse) -> Response:
    await chats.database.run(chats.delete_response, place)
    return _json({"id": place.id, "object": "response.deleted", "deleted": True})


@router.get("/responses/{response_id}/input_items")
async def list_input_items(
    chats: Store, place: StoredResponse, paging: Annotated[Paging, Query()]
) -> Response:
    return await chats.database.run(_page, input_of(place), paging)


@router.post("/conversations")
async def create_conversation(
    chats: Store, request: Request, body: NewConversation | None = None
) -> Response:
    body = body or NewConversation()
    first = await _checked(request, body.items or [])
    place = await chats.database.run(chats.create_conversation, api_key_of(request), body.metadata, first)
    return _described(place, body.metadata)


@router.get("/conversations/{conversation_id}")
async def retrieve_conversation(place: Conversation) -> Response:
    return _described(place, place.row.metadata)


@router.post("/conversations/{conversation_id}")
async def update_conversation(chats: Store, place: Conversation, body: NewMetadata) -> Response:
    await chats.database.run(chats.set_metadata, place, body.metadata)
    return _described(place, body.metadata)


@router.delete("/conversations/{conversation_id}")
async def delete_conversation(chats: Store, place: Conversation) -> Response:
    await chats.database.run(chats.delete_conversation, place)
    return _json({"id": place.id, "object": "conversation.deleted", "deleted": True})


@router.post("/conversations/{conversation_id}/items")
async def add_items(chats: Store, place: Conversation, request: Request, body: NewItems) -> Response:
    added = await chats.database.run(chats.add_items, place, await _checked(request, body.items))
    return await chats.database.run(_list, added, False)


@router.get("/conversations/{conversation_id}/items")
async def list_items(chats: Store, place: Conversation, paging: Annotated[Paging, Query()]) -> Response:
    return await chats.database.run(_page, place.transcript, paging)


@router.get("/conversations/{conversation_id}/items/{item_id}")
async def retrieve_item(chats: Store, place: Conversation, item_id: str) -> Response:
    position = await chats.database.run(place.transcript.position_of, item_id)
    (item,) = await chats.database.run(place.transcript.read, position, position + 1)
    return _json(as_listed(item_id, await chats.database.run(place.transcript.with_media, item)))


@router.delete("/conversations/{conversation_id}/items/{item_id}")
async def delete_item(chats: Store, place: Conversation, item_id: str) -> Response:
    await chats.database.run(chats.delete_item, place, item_id)
    return _described(place, place.row.metadata)


async def _checked(request: Request, items: list[Item]) -> list[Item]:
    """An item that vLLM cannot render would make every later turn fail."""
    renderer = request.app.state.online_renderer.renderer
    if len(items) > (limit := renderer.sizes.input_items):
        problem = f"items has more than {limit} entries, the limit of this server."
        renderer.admission.refuse("too_large", problem, "items")

    def check() -> None:
        if names_stored_media(items):
            renderer.admission.refuse("bad_argument", FORGED_MEDIA, "items")
        try:
            parsed = ResponsesRequest.model_validate({"input": list(items)})
        except ValidationError as error:
            number = next((part for part in error.errors()[-1]["loc"] if isinstance(part, int)), 0)
            problem = f"items[{number}] is not an input item of the Responses API."
            renderer.admission.refuse("bad_argument", problem, "items")
        construct_chat_messages_with_tool_call(parsed.input)

    await renderer.run_off_loop(check, len(await request.body()))
    return items


def _page(transcript: Transcript, paging: Paging) -> Response:
    after = None if paging.after is None else transcript.position_of(paging.after)
    if paging.order == "asc":
        start = 0 if after is None else after + 1
        stop = transcript.stop_within(start, start + paging.limit, MAX_PAGE_BYTES)
        rows, has_more = transcript.read_with_ids(start, stop), stop < transcript.length
    else:
        stop = transcript.length if after is None else after
        start = transcript.start_within(max(stop - paging.limit, 0), stop, MAX_PAGE_BYTES)
        rows, has_more = transcript.read_with_ids(start, stop)[::-1], start > 0
    page: list[tuple[str, Item]] = []
    room = MAX_PAGE_BYTES
    for item_id, item in rows:
        whole = transcript.with_media(item)
        if (room := room - len(encode(whole))) < 0 and page:
            break
        page.append((item_id, whole))
    return _list(page, has_more or len(page) < len(rows))


def _list(items: list[tuple[str, Item]], has_more: bool) -> Response:
    first, last = (items[0][0], items[-1][0]) if items else (None, None)
    data = [as_listed(*each) for each in items]
    return _json({"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": has_more})


def _described(place: Place, metadata: Any) -> Response:
    created_at = place.row.created_at
    return _json(
        {"id": place.id, "object": "conversation", "created_at": created_at, "metadata": metadata or {}}
    )


def _json(body: dict[str, Any]) -> Response:
    """In ASCII, since a client's text need not be valid Unicode."""
    return Response(json.dumps(body), media_type="application/json")
