"""vLLM's real front end, from request to response, with the caller in the place of the engine."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from starlette.datastructures import State
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient

ROUTES = {
    "chat": (ChatCompletionRequest, "openai_serving_chat", "create_chat_completion"),
    "completions": (CompletionRequest, "openai_serving_completion", "create_completion"),
    "responses": (ResponsesRequest, "openai_serving_responses", "create_responses"),
}
# Turns of the event loop that take an engine output through the output handler and a route.
_HOPS = 2


class _Core:
    """The part of `EngineCoreClient` that requests use."""

    def __init__(self) -> None:
        self.requests: asyncio.Queue[EngineCoreRequest] = asyncio.Queue()
        self.outputs: asyncio.Queue[EngineCoreOutputs] = asyncio.Queue()
        self.add_request_async, self.get_output_async = self.requests.put, self.outputs.get
        self.resources = SimpleNamespace(engine_dead=False)
        self.engine_ranks_managed = [0]

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return ("generate",)

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        pass

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        pass


class Answer:
    """A request in flight."""

    def __init__(self, core: _Core, request: EngineCoreRequest, reader: asyncio.Task[None]) -> None:
        self.request = request
        self._core = core
        self._reader = reader

    async def generate(self, token_ids: list[int], finish_reason: FinishReason | None = None) -> None:
        """Deliver one engine step's tokens."""
        output = EngineCoreOutput(self.request.request_id, token_ids, finish_reason=finish_reason)
        self._core.outputs.put_nowait(EngineCoreOutputs(outputs=[output]))
        for _ in range(_HOPS):
            await asyncio.sleep(0)

    async def finish(self, token_ids: list[int]) -> None:
        await self.generate(token_ids, FinishReason.LENGTH)
        await self._reader

    async def abandon(self) -> None:
        self._reader.cancel()
        await asyncio.wait([self._reader])


class FrontEnd:
    def __init__(self, state: State, core: _Core) -> None:
        self.state = state
        self._core = core

    async def ask(self, route: str, body: dict[str, Any], receive: Callable[[Any], object]) -> Answer:
        """Start a request. `receive` gets each streamed event, or the one response."""
        reader = asyncio.create_task(self._read(route, body, receive))
        arrival = asyncio.create_task(self._core.requests.get())
        await asyncio.wait([reader, arrival], return_when=asyncio.FIRST_COMPLETED)
        if not arrival.done():
            arrival.cancel()
            await reader
            raise ValueError("The request was answered without reaching the engine.")
        return Answer(self._core, arrival.result(), reader)

    async def _read(self, route: str, body: dict[str, Any], receive: Callable[[Any], object]) -> None:
        request_class, handler, method = ROUTES[route]
        response = await getattr(getattr(self.state, handler), method)(request_class(**body))
        if isinstance(response, AsyncIterator):
            async for event in response:
                receive(event)
        else:
            receive(response)


@asynccontextmanager
async def front_end(model: str, *flags: str) -> AsyncIterator[FrontEnd]:
    """Takes the flags of `vllm serve`."""
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(["--model", model, *flags])
    core, state = _Core(), State()
    with patch.object(EngineCoreClient, "make_async_mp_client", return_value=core):
        engine = AsyncLLM.from_engine_args(AsyncEngineArgs.from_cli_args(args))
    try:
        args.structured_outputs_config = engine.vllm_config.structured_outputs_config
        await init_app_state(engine, state, args, ("generate",))
        yield FrontEnd(state, core)
    finally:
        engine.shutdown()
