"""Every private name of another package that we depend on, and the versions on which they were tested.

tests/compat fails when one is gone, when nothing uses one, and when the source uses one that is not here.
The simulator keeps its own. `torch.utils._pytree` counts as a library.
"""

TESTED_ON = {
    "torch": "2.10 and 2.16",
    "thunder": "0.2.7.dev20260201",
    "nvfuser": "0.2.36",
    "numpy": "2.5",
    "python": "3.12",
}
INTERNAL_PACKAGES = ("thunder.core", "thunder.executors", "thunder.extend", "torch.fx.experimental")
"""Their names are private without an underscore."""

NAMES = {
    "torch": """_TorchCompileInductorWrapper _TorchCompileWrapper _assert_async _disable_dynamo _neg_view
        Generator._cdata Tensor._cdata Tensor._is_zerotensor Tensor._version Tensor._indices Tensor._nnz
        Tensor._values nn.Module._call_impl
        _numpy.random _subclasses.fake_tensor.FakeTensorMode _functorch.config.patch _higher_order_ops
        _prims_common.make_contiguous_strides_for autograd._engine_run_backward _foreach_copy_
        nn.Module._replicate_for_data_parallel library._scoped_library
        overrides._get_current_function_mode_stack random._manual_seed_impl
        overrides._get_current_function_mode overrides._pop_mode_temporarily
        _subclasses.fake_tensor.FakeTensor _subclasses.functional_tensor.FunctionalTensor
        nn.modules.module._has_any_global_hook amp.GradScaler._unscale_grads_
        amp.GradScaler._maybe_opt_step ops.aten._unsafe_view.default
        autograd.Function._register_hook
        autograd.graph.Node._input_metadata utils.data.dataloader._BaseDataLoaderIter""",
    "torch._C": """DisableTorchFunction DispatchKey.CompositeImplicitAutograd _DisableFuncTorch
        _DisableTorchDispatch _current_graph_task_id _has_storage _autograd._unsafe_set_version_counter
        _functorch.is_functorch_wrapped_tensor DispatchKey.PreDispatch _SetExcludeDispatchKeyGuard
        DispatchKey.CPU DispatchKey.CUDA DispatchKeySet _swap_tensor_impl
        _get_cudnn_enabled _get_mkldnn_enabled _set_cudnn_enabled _set_mkldnn_enabled
        _get_sdp_priority_order _set_sdp_priority_order _is_fwd_grad_enabled
        _autograd._top_saved_tensors_default_hooks _WeakTensorRef _functorch.get_unwrapped
        _functorch.is_gradtrackingtensor
        DispatchKey.BackendSelect _distributed_c10d._create_work_from_future
        _distributed_c10d.Reducer._rebuild_buckets
        _autograd._push_saved_tensors_default_hooks _DisableAutocast _are_functorch_transforms_active
        _dynamo.eval_frame.set_eval_frame _PreserveDispatchKeyGuard _dynamo_save_local_dispatch_key_set
        _is_tracing _len_torch_dispatch_stack _set_grad_enabled
        _functorch.get_dynamic_layer_stack_depth _functorch.pop_dynamic_layer_stack_and_undo_to_depth""",
    "torch._dynamo": """optimize backends.registry.lookup_backend exc.BackendCompilerFailed pgo._CODE_STATE
        config._get_dict config.accumulated_recompile_limit config.recompile_limit
        config.use_numpy_random_stream convert_frame._compile convert_frame.compile_lock eval_frame._stance
        eval_frame._callback_from_stance guards.install_guard trace_rules.lookup_inner
        variables.SkipFunctionVariable config.skip_nnmodule_hook_guards config.specialize_float
        eval_frame.skip_code guards.profile_guard_manager output_graph.OutputGraph.call_user_compiler
        symbolic_convert.InstructionTranslator.current_tx trace_rules.check_file utils.numpy_to_tensor_wrapper
        utils.run_node variables.builder.wrap_to_fake_tensor_and_record
        output_graph.OutputGraph.compile_subgraph __file__ types.ConvertFrameReturn eval_frame.OptimizedModule
        utils._get_dynamo_config_for_logging utils._scrubbed_inductor_config_for_logging""",
    "torch._functorch._aot_autograd.runtime_wrappers": "initialize_rng_states",
    "torch._guards": "TracingContext.get TracingContext.try_get active_fake_mode",
    "torch._higher_order_ops": "scan.generic_scan",
    "torch._inductor": """config.compile_threads config.cpp.cxx config.cpu_backend config.fallback_random
        config.cuda_backend
        codegen.cpp.CppOverrides.inline_asm_elementwise codegen.cpp.CppVecOverrides.inline_asm_elementwise
        codegen.cpp.CppVecKernel._get_vec_type ir.FlexibleLayout.contiguous_strides ir.Pointwise.create
        codecache.FxGraphHashDetails utils.get_donated_idxs
        list_mode_options lowering.register_lowering utils.sympy_dot virtualized.V virtualized.ops""",
    "torch._library": "custom_ops.OPDEFS",
    "torch._ops": "HigherOrderOperator OpOverload OpOverloadPacket OperatorBase",
    "torch.distributed.fsdp": "FSDPModule._get_fsdp_state _fully_shard._fsdp_state.FSDPState._lazy_init",
    "torch.distributed.tensor": """DTensor._local_tensor _dispatch _dispatch.is_rng_supported_mesh
        _random _random._rng_tracker""",
    "torch.distributed.tensor._dtensor_spec": "DTensorSpec TensorMeta",
    "torch.cuda": "_initialization_lock _lazy_seed_tracker _queued_calls",
    "torch.fx._symbolic_trace": "is_fx_symbolic_tracing",
    "torch.fx.experimental": """proxy_tensor.disable_proxy_modes_tracing symbolic_shapes.statically_known_true
        symbolic_shapes.has_free_symbols _config.backed_size_oblivious _config.use_duck_shape
        _config.patch""",
    "torch.utils._python_dispatch": """TorchDispatchMode.ignore_compile_internals _disable_current_modes
        _get_current_dispatch_mode _pop_mode _pop_mode_temporarily _push_mode""",
    "torch.utils._triton": "has_triton",
    "torch.utils.checkpoint": """_CachedTorchDispatchMode CheckpointFunction.apply
        _checkpoint_without_reentrant_generator _checkpoint_without_reentrant_generator_impl""",
    "thunder": "_recursive_jit_call_warning",
    "thunder.core": """compile_data.get_compile_data langctxs.Languages langctxs.langctx
        devices.Device devices.cpu devices.to_device devices.to_torch_device
        dtypes.dtype dtypes.float32 dtypes.to_dtype dtypes.to_torch_dtype symbol.BoundSymbol symbol.Symbol
        trace.TraceProvenance trace.from_trace trace.get_tracectx trace.tracectx transform_common.Transform
        transforms.add_transform transforms.nondifferentiable_vjp_symbols transforms.register_grad""",
    "thunder.core.interpreter": """__file__ _setup_frame_and_run_python_function do_raise unwrap
        get_interpreterruntimectx""",
    "thunder.core.jit_ext": """_general_jit_lookaside_map ensure_recursive_proxies general_jit_lookaside
        interpreter_needs_wrap""",
    "thunder.core.prims": """OpTags.AUTO_REGISTERED OpTags.DONT_DCE OpTags.IN_PLACE PrimIDs clone copy_
        convert_element_type convolution linear matmul squeeze transpose
        get_grad make_prim put_grad python_return randint randn shallow_copy uniform update_aliases""",
    "thunder.core.proxies": "IntegerProxy NumberProxy Proxy TensorProxy variableify",
    "thunder.executors": "torch_compile.torch_compile_ex._implmap torchex.ex",
    "thunder.executors.nvfuserex_impl": """_select_device create_fd ex.fusion_pass getnv lcdtype_to_nvdtype
        register_supported""",
    "thunder.extend": "ImplInfo TemporaryExecutor get_executor",
    "thunder.torch": "_torch_to_thunder_function_map",
    "nvfuser_direct": "FusionDefinition._get_device_index FusionDefinition.execute",
    "numpy.random": "RandomState._bit_generator mtrand._rand",
    "random": "_inst",
    "sys": "_getframe",
}
"""By module, the names that can be looked up in it."""

OBJECT_ATTRIBUTES = {
    "torch._dynamo.convert_frame": "_torchdynamo_orig_backend",
    "torch._dynamo.decorators": "_dynamo_weak_dynamic_indices",
    "torch._dynamo.eval_frame": "_orig_mod _torchdynamo_orig_callable _torchdynamo_wrapper_id",
    "torch._dynamo.output_graph": "_dynamo_source compiler_fn compile_subgraph_reason root_tx side_effects",
    "torch._dynamo.symbolic_convert": "debug_locals one_graph",
    "torch._inductor.codegen.cpp": "tiling_factor",
    "torch._ops": "_schema",
    "torch.distributed.fsdp._fully_shard._fsdp_state": """_fsdp_param_group _fsdp_param_groups _is_root
        _state_ctx _training_state all_states iter_forward_root""",
    "torch.nn.parallel.distributed": "_has_rebuilt_buckets _static_graph_delay_allreduce_enqueued",
    "torch.nn.modules.module": """_backward_hooks _backward_pre_hooks _buffers _forward_hooks
        _forward_pre_hooks _non_persistent_buffers_set""",
    "thunder": "_lc_cd core.module._forward_fn core.symbol._call_ctx core.trace._siginfo",
    "nvfuser_direct": "fec",
}
"""By module, the attributes that its code sets on objects."""

ONLY_SINCE = {
    "_dynamo_save_local_dispatch_key_set": "2.16",
    "_fsdp_param_groups": "2.16",
    "_checkpoint_without_reentrant_generator_impl": "2.16",
    "_torchdynamo_wrapper_id": "2.16",
}
"""The names that the older of the tested versions lacks."""
