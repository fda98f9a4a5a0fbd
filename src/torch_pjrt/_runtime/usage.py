"""What a device's live tensors take, and which lines made them. It needs no JAX."""

from collections import Counter

from torch_pjrt._runtime import source
from torch_pjrt._shim import native

MOST_LINES = 5
shortages = Counter[int]()  # by device


def in_units(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{nbytes} B"


def largest_tensors(device: int) -> str:
    """Return a row for each of the lines whose live tensors take the most, and one for all other tensors."""
    (total, _, _), (count, _, _) = native.statistics(device)
    storages = Counter(native.large_storages(device))
    sizes, counts = Counter[str](), Counter[str]()
    for (nbytes, line), alike in storages.items():
        where = source.describe(line)
        sizes[where] += nbytes * alike
        counts[where] += alike
    rows = [(nbytes, counts[where], f"from {where}") for where, nbytes in sizes.most_common(MOST_LINES)]
    rest = (total - sum(row[0] for row in rows), count - sum(row[1] for row in rows), "from elsewhere, or small")
    lines = [
        f"{in_units(size):>12} in {n} tensor{'s' * (n > 1)} {origin}" for size, n, origin in [*rows, rest] if n > 0
    ]
    return "\n".join([f"Live tensors take {in_units(total)} of xla:{device}{':' if lines else '.'}", *lines])


def note_shortage(device: int) -> str:
    """Count an out-of-memory error, and return the end of its message."""
    shortages[device] += 1
    return f"\n{largest_tensors(device)}"
