"""What a client is told when the store cannot do as it asked."""

import reprlib
from http import HTTPStatus

from fastapi import HTTPException

_short = reprlib.Repr()
_short.maxstring = 80


def not_found(noun: str, name: str) -> HTTPException:
    """The same for an id that is unknown, expired or somebody else's."""
    return HTTPException(HTTPStatus.NOT_FOUND, f"{noun} with id {_short.repr(name)} not found.")


def changed_meanwhile() -> HTTPException:
    problem = "Another request changed the conversation meanwhile. This turn was not stored: send it again."
    return HTTPException(HTTPStatus.CONFLICT, problem)


def store_failed(is_full: bool) -> HTTPException:
    """The database's own message names its host and user, so it goes only to the log."""
    if is_full:
        return HTTPException(HTTPStatus.INSUFFICIENT_STORAGE, "The chat store is full. Nothing was stored.")
    problem = "The chat store cannot be read or written now. The server's log has the cause."
    return HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, problem)
