"""Every patch, by its module in this package and by the time at which it is applied."""

# When vLLM loads its plugins, whatever its version. They find out whether the policy is asked for.
GATES = ("startup.engine_args", "startup.pickled_arguments")

# At the same time, if this vLLM is supported. They do nothing for an engine without the policy.
ENGINE = (
    "startup.draft_length",
    "startup.capacity_messages",
    "startup.media",
    "server.activation",
    "speedups.prompt_hashes",
)

# When the first renderer with the policy on is built.
SERVER = (
    "server.http_admission",
    "server.harmony",
    "server.store.hooks",
    "server.engine_admission",
    "server.sessions",
    "server.forwarded_tokens",
    "server.system_merging",
    "server.usage",
    "server.headers",
    "server.reported_length",
    "server.metrics.exporter",
    "server.limits.routes",
    "server.limits.sequences",
    "server.limits.scoring",
    "speedups.token_reuse",
    "speedups.packed_ids",
    "speedups.detokenizer_text",
    "speedups.chat_stream_records",
    "speedups.responses_text",
    "speedups.parser_history",
    "speedups.hermes_sent_text",
)

# In CPU mode, with or without the policy: as the arguments are built, and as a worker starts.
CPU_ARGUMENTS = ("cpu.batch_defaults", "cpu.users_backend", "cpu.model_inspection")
CPU_WORKER = (
    "cpu.operators",
    "cpu.linear",
    "cpu.experts",
    "cpu.delta_net",
    "cpu.state_space",
    "cpu.lazy_buffers",
    "cpu.triton_attention",
    "cpu.narrow_values",
)
CPU_KERNELS = ("cpu.interpreter", "cpu.step_kernels", "cpu.sampler_kernels", "cpu.staged_writes")

# By the worker's own code, to one model's objects or for the length of one call.
WORKER = (
    "worker.convert",
    "worker.model_runner",
    "worker.media_positions",
    "worker.warm_up",
    "worker.attention.choice",
    "worker.attention.flash",
    "worker.attention.triton",
    "worker.attention.latent",
    "worker.query_scale",
    "worker.rope.probe",
    "worker.rope.transformers",
    "worker.rope.fused_qwen",
    "cpu.worker",
)

ALL = (*GATES, *ENGINE, *SERVER, *CPU_ARGUMENTS, *CPU_WORKER, *CPU_KERNELS, *WORKER)
