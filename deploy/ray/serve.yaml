# Replicas behind Ray Serve, on a running Ray cluster: serve deploy deploy/ray/serve.yaml
http_options:
  # Ray Serve checks no API key. Listen on other addresses only behind a gateway that does.
  host: 127.0.0.1
  port: 8000
applications:
  - name: vllm-sink
    route_prefix: /
    import_path: ray.serve.llm:build_openai_app
    args:
      ingress_deployment_config:
        graceful_shutdown_timeout_s: 600
        autoscaling_config: {min_replicas: 2, max_replicas: 2}
      llm_configs:
        - model_loading_config:
            model_id: chat
            model_source: Qwen/Qwen3-8B
          log_engine_metrics: true
          engine_kwargs:
            additional_config:
              kv_policy: {name: sink, window: 8176}
            tensor_parallel_size: 1
            pipeline_parallel_size: 1
            # A long prefill takes at most half of a step, so that other chats keep moving.
            max_num_batched_tokens: 4096
            long_prefill_token_threshold: 2048
          deployment_config:
            # A changed replica starts before an old one stops, which needs a spare GPU.
            max_surge_percent: 12
            graceful_shutdown_timeout_s: 600
            autoscaling_config: {min_replicas: 2, max_replicas: 8, target_ongoing_requests: 40}
            # Same X-Session-ID, same replica. Requests without one spread out.
            request_router_config:
              request_router_class: ray.serve.experimental.consistent_hash_router.ConsistentHashRouter
