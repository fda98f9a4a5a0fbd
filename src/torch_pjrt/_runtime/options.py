"""XLA's compile options: ours, and the user's over them."""

from torch_pjrt._runtime import client

Options = tuple[tuple[str, bool | int | float | str], ...]

_EXACTNESS = {
    "xla_allow_excess_precision": False,  # or fused bfloat16 ops skip torch's rounding between them
}
_BY_PLATFORM = {
    "cpu": {
        "xla_cpu_use_fusion_emitters": False,  # compiles a third faster, and runs no slower
        "xla_cpu_enable_fast_min_max": False,  # or maximum and minimum lose NaN
    },
}


def with_defaults(options: Options) -> dict[str, bool | int | float | str]:
    return {**_EXACTNESS, **_BY_PLATFORM.get(client.platform(), {}), **dict(options)}
