# litellm --config deploy/litellm/config.yaml
model_list:
  - model_name: chat
    litellm_params:
      model: hosted_vllm/chat
      api_base: os.environ/CHAT_URL
      api_key: os.environ/CHAT_API_KEY
general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY
  # Passes on the client's headers that start with x-, the session header among them.
  forward_client_headers_to_llm_api: true
