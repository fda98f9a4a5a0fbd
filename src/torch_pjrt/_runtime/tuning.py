"""Process and compiler settings that suit one platform only. Others get XLA's own defaults."""


def compile_options(platform: str) -> dict[str, bool | int | float | str]:
    if platform != "cpu":
        return {}
    return {
        "xla_cpu_use_fusion_emitters": False,  # compiles a third faster, and runs no slower
        "xla_cpu_enable_fast_min_max": False,  # or maximum and minimum lose NaN
    }
