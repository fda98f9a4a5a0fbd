"""`torch.xla`'s figures of memory."""

from collections import Counter, OrderedDict

from torch_pjrt._device.streams import Device, index_of
from torch_pjrt._runtime import usage
from torch_pjrt._shim import native

_before_reset = Counter[tuple[int, str]]()  # by device and key, for the figures that accumulate


def memory_allocated(device: Device = None) -> int:
    """Return the bytes in live tensors, whether they are computed yet or not."""
    return native.usage(index_of(device))[0]


def max_memory_allocated(device: Device = None) -> int:
    """Return the peak of `memory_allocated`, with the temporary buffers of a running program added."""
    return native.usage(index_of(device))[1]


def memory_reserved(device: Device = None) -> int:
    """Return the bytes of the plugin's pool, if it has one, and at least `memory_allocated`."""
    index = index_of(device)
    from torch_pjrt._runtime import client, memory

    return max(memory_allocated(index), memory.pool_bytes(client.devices()[index]))


def max_memory_reserved(device: Device = None) -> int:
    return max(max_memory_allocated(device), memory_reserved(device))  # a pool never shrinks


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Return the bytes that new tensors can take, and all that the device has."""
    index = index_of(device)
    from torch_pjrt._runtime import client, memory

    total = client.device_memory()
    return max(0, min(total - memory_allocated(index), memory.free_bytes(client.devices()[index]))), total


def memory_stats(device: Device = None) -> dict[str, int]:
    """Return those of `torch.cuda.memory_stats` that mean something here."""
    index = index_of(device)
    stats = {key: value - _before_reset[index, key] for key, value in _totals(index).items()}
    stats["reserved_bytes.all.current"] = memory_reserved(index)
    stats["reserved_bytes.all.peak"] = max_memory_reserved(index)
    return OrderedDict(sorted(stats.items()))


def _totals(index: int) -> dict[str, int]:
    sizes, counts = native.statistics(index)
    # Sizes are not rounded up, and a storage is never kept for another stream. So CUDA's three measures are one.
    kinds = dict.fromkeys(["allocated_bytes", "active_bytes", "requested_bytes"], sizes)
    kinds |= dict.fromkeys(["allocation", "active"], counts)
    totals = {"num_ooms": usage.shortages[index]}
    for kind, (current, peak, allocated) in kinds.items():
        figures = {"current": current, "peak": peak, "allocated": allocated, "freed": allocated - current}
        totals |= {f"{kind}.all.{name}": value for name, value in figures.items()}
    return totals


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    """Return the figures as a table. Unless it is `abbreviated`, the lines that hold the most memory follow."""
    index = index_of(device)
    stats, (free, total) = memory_stats(index), mem_get_info(index)
    columns = ("current", "peak", "allocated", "freed")
    lines = [
        f"xla:{index} has {usage.in_units(free)} free of {usage.in_units(total)}. "
        f"Out-of-memory errors: {stats['num_ooms']}",
        " " * 9 + "".join(f"{column:>12}" for column in columns),
    ]
    for label, kind in [("Allocated", "allocated_bytes"), ("Reserved", "reserved_bytes"), ("Tensors", "allocation")]:
        figures = [stats[key] for column in columns if (key := f"{kind}.all.{column}") in stats]
        cells = figures if kind == "allocation" else map(usage.in_units, figures)
        lines.append(f"{label:9}" + "".join(f"{cell:>12}" for cell in cells))
    return "\n".join(lines if abbreviated else [*lines, usage.largest_tensors(index)])


def reset_peak_memory_stats(device: Device = None) -> None:
    native.reset_peaks(index_of(device))


def reset_accumulated_memory_stats(device: Device = None) -> None:
    index = index_of(device)
    for key, value in _totals(index).items():
        if not key.endswith(("current", "peak")):
            _before_reset[index, key] = value
