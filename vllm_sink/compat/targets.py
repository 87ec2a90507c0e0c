"""Short names for the classes behind vLLM's HTTP routes, which several patches wrap."""

CHAT = "vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat"
CHAT_BATCH = "vllm.entrypoints.openai.chat_completion.batch_serving:OpenAIServingChatBatch"
COMPLETION = "vllm.entrypoints.openai.completion.serving:OpenAIServingCompletion"
RESPONSES = "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses"
TOKENS = "vllm.entrypoints.scale_out.token_in_token_out.serving:ServingTokens"
ONLINE_RENDERER = "vllm.renderers.online_renderer:OnlineRenderer"
