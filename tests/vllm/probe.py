"""A vLLM worker extension that shows the tests what splitfuse did inside a worker."""

import torch

import splitfuse as sf

if not hasattr(torch.ops._C, "init_cpu_memory_env"):
    # The one compiled operator that a CPU worker insists on. It binds memory to a NUMA node.
    _library = torch.library.Library("_C", "FRAGMENT")
    _library.define("init_cpu_memory_env(int[] nodes) -> ()")
    _library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")

_runs = []
_run = sf.Plan.run


def _recorded_run(plan, q, cache, **options):
    result = _run(plan, q, cache, **options)
    _runs.append(
        {
            "plan": id(plan),
            "requests": plan.num_requests,
            "tokens": plan.num_tokens,
            "cost": int(sum(plan.work_costs())),
            "heads": q.shape[1],
            "cache": cache.dtype,
            "values": cache.value_dtype,
            "options": [name for name, value in options.items() if value is not None],
        }
    )
    return result


sf.Plan.run = _recorded_run


class Probe:
    def take_runs(self):
        """Every call of Plan.run since the last time."""
        runs = list(_runs)
        _runs.clear()
        return runs

    def run_warm_up_steps(self):
        """The made-up steps that the V2 runner starts with, unless it is told to be eager."""
        from vllm.v1.worker.gpu.warmup import _warmup_kernels

        # Only the greedy ones: Triton's interpreter cannot run vLLM's top-k sampler.
        with torch.inference_mode():
            _warmup_kernels(self.model_runner, self.execute_model, self.sample_tokens, greedy=True)

    def fill_cache_with_nan(self):
        """Leaves in every slot, int8 scales included, the worst that an earlier request could."""
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            if getattr(layer, "kv_cache", torch.empty(0)).numel():
                with torch.inference_mode():
                    layer.kv_cache.view(torch.uint8).fill_(0xFF)
