"""What each module of torch_xla has here, and what to use in place of the names that it lacks."""

# For each module: the files of this folder that its names come from, and those names.
MODULES: dict[str, dict[str, str]] = {
    "torch_xla": {
        "devices": "device devices device_count manual_seed real_devices",
        "processes": "launch",
        "steps": "compile get_custom_compile_options set_custom_compile_options step sync",
    },
    "torch_xla.amp": {"devices": "autocast"},
    "torch_xla.amp.syncfree": {"syncfree": "Adam AdamW SGD"},
    "torch_xla.core": {},
    "torch_xla.core.dynamo_bridge": {"dynamo": "extract_compiled_graph"},
    "torch_xla.core.xla_model": {
        "collectives": "REDUCE_AND REDUCE_MAX REDUCE_MIN REDUCE_MUL REDUCE_OR REDUCE_SUM all_gather all_reduce "
        "all_to_all broadcast_master_param collective_broadcast collective_permute mesh_reduce reduce_gradients "
        "reduce_scatter reduce_scatter_bucketized rendezvous",
        "devices": "get_memory_info get_rng_state get_xla_supported_devices is_xla_tensor set_rng_state xla_device "
        "xla_device_hw xla_real_devices",
        "loaders": "send_cpu_data_to_device",
        "metrics": "RateTracker",
        "saving": "save",
        "steps": "add_step_closure mark_step optimizer_step wait_device_ops",
        "world": "get_local_ordinal get_ordinal is_master_ordinal master_print xrt_world_size",
    },
    "torch_xla.debug": {},
    "torch_xla.debug.metrics": {
        "metrics": "clear_all clear_counters clear_metrics counter_names counter_value executed_fallback_ops "
        "metric_data metric_names metrics_report short_metrics_report"
    },
    "torch_xla.debug.profiler": {
        "profiling": "StepTrace Trace start_server start_trace stop_trace trace trace_detached trace_me"
    },
    "torch_xla.distributed": {},
    "torch_xla.distributed.fsdp": {
        "layers": "checkpoint_module",
        "sharded_replicas": "XlaFullyShardedDataParallel consolidate_sharded_model_checkpoints",
    },
    "torch_xla.distributed.fsdp.utils": {"layers": "checkpoint_module"},
    "torch_xla.distributed.fsdp.wrap": {
        "fsdp": "always_wrap_policy lambda_auto_wrap_policy size_based_auto_wrap_policy transformer_auto_wrap_policy"
    },
    "torch_xla.distributed.parallel_loader": {"loaders": "MpDeviceLoader ParallelLoader"},
    "torch_xla.distributed.spmd": {
        "meshes": "HybridMesh Mesh ShardingSpec clear_sharding get_1d_mesh get_global_mesh mark_sharding "
        "mark_sharding_with_gradients set_global_mesh"
    },
    "torch_xla.distributed.xla_backend": {},  # scripts import it to get the backend "xla", which is always there
    "torch_xla.distributed.xla_multiprocessing": {"processes": "MpModelWrapper spawn"},
    "torch_xla.experimental": {"steps": "eager_mode"},
    "torch_xla.experimental.custom_kernel": {"layers": "flash_attention"},
    "torch_xla.experimental.scan": {"layers": "scan"},
    "torch_xla.experimental.scan_layers": {"layers": "scan_layers"},
    "torch_xla.experimental.spmd_fully_sharded_data_parallel": {"fsdp": "SpmdFullyShardedDataParallel"},
    "torch_xla.runtime": {
        "devices": "addressable_device_count addressable_runtime_device_count device_type global_device_count "
        "global_runtime_device_count initialize_cache local_device_count set_device_type",
        "world": "global_ordinal is_spmd local_ordinal local_process_count process_count process_index use_spmd "
        "world_size",
    },
    "torch_xla.test": {},
    "torch_xla.test.test_utils": {
        "reporting": "close_summary_writer get_summary_writer now print_test_update print_training_update "
        "write_to_summary"
    },
    "torch_xla.utils": {},
    "torch_xla.utils.checkpoint": {"layers": "checkpoint"},
    "torch_xla.utils.utils": {"loaders": "SampleGenerator"},
}

# Modules that scripts often import without using them. The import works, and each name in them raises.
EMPTY_MODULES = {
    "torch_xla.backends": "torch.set_float32_matmul_precision",
    "torch_xla.core.functions": "torch.distributed.nn.functional",
    "torch_xla.utils.serialization": "torch.save and torch.load, or torch_pjrt.spmd.save and load",
}

# By a name, or by the module that it is in.
ADVICE = {
    **EMPTY_MODULES,
    "torch_xla._XLAC": "torch_pjrt.stablehlo, torch_pjrt.explain or torch_pjrt.spmd.layout to look inside",
    "torch_xla.amp": "torch.amp",
    "torch_xla.core.xla_builder": "torch_pjrt.call_jax",
    "torch_xla.core.xla_model": "torch.distributed for collectives, and torch.xla for the device",
    "torch_xla.core.xla_model.get_stablehlo": "torch_pjrt.stablehlo",
    "torch_xla.debug": "torch_pjrt.metrics and torch_pjrt.explain",
    "torch_xla.debug.profiler": "torch.profiler, or jax.profiler for XLA's whole trace",
    "torch_xla.distributed": 'torch.distributed with the backend "xla"',
    "torch_xla.distributed.fsdp": "torch's fully_shard, and torch.distributed.checkpoint to save",
    "torch_xla.distributed.spmd": "torch_pjrt.spmd",
    "torch_xla.distributed.spmd.debugging": "print(torch_pjrt.spmd.layout(tensor))",
    "torch_xla.distributed.xla_multiprocessing": "torch_xla.launch, and build the model in each process",
    "torch_xla.experimental.custom_kernel": "torch_pjrt.jax_op",
    "torch_xla.experimental.distributed_checkpoint": "torch_pjrt.spmd.save and load",
    "torch_xla.runtime": "torch.xla, torch.distributed, or jax.devices()",
    "torch_xla.stablehlo": "torch_pjrt.export",
    "torch_xla.utils.checkpoint": "torch.utils.checkpoint",
    "torch_xla": "plain PyTorch, as on any other device",
}


def explain_missing(name: str) -> str:
    closest = max((known for known in ADVICE if f"{name}.".startswith(f"{known}.")), key=len)
    return f"torch_pjrt.compat has no {name}. Use {ADVICE[closest]}."
