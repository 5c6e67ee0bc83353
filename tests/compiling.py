"""`jit` for large programs on small data: it compiles three times as fast, and runs slower."""

import jax


def quickly_compiled(fn):
    options = {"xla_backend_optimization_level": 0}
    if jax.__version_info__[:2] == (0, 10):
        options["xla_cpu_use_fusion_emitters"] = False
    return jax.jit(fn, compiler_options=options)
