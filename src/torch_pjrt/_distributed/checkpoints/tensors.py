"""One saved tensor's way into the state: read to the host and checked, then uploaded, and only then written."""

from dataclasses import dataclass
from typing import Any

import torch

from torch_pjrt._distributed.checkpoints import parts
from torch_pjrt._distributed.checkpoints.files import Version
from torch_pjrt._distributed.checkpoints.outlines import Entry


def shape_of(saved: Any, version: Version) -> torch.Size | None:
    """Return the entry's shape, or None if it is not a tensor."""
    if isinstance(saved, Entry):
        return getattr(version.entries[saved.name], "size", None)
    return saved.shape if isinstance(saved, torch.Tensor) else None


@dataclass(eq=False)
class Transfer:
    name: str
    saved: Entry | torch.Tensor  # a tensor if it was pickled within a plain value
    target: Any = None  # None until it is read, if the state has no tensor for it
    parameter: torch.Tensor | None = None  # whose sharding a new tensor takes
    is_new: bool = False
    host: parts.HostBuffers | None = None
    loaded: torch.Tensor | None = None
    before: torch.Tensor | None = None

    @classmethod
    def into(cls, target: torch.Tensor, saved: Entry | torch.Tensor, version: Version, name: str) -> "Transfer":
        if torch.nn.parameter.is_lazy(target):
            raise ValueError(f"Cannot load {name}: its module is lazy, and has no shapes until it has run once.")
        if target.is_meta:
            raise ValueError(f"Cannot load {name}: it is on the meta device. Call to_empty first.")
        if (shape := shape_of(saved, version)) != target.shape:
            raise RuntimeError(f"Cannot load {name}: Size mismatch between the saved {shape} and its {target.shape}.")
        return cls(name, saved, target)

    @classmethod
    def new(cls, saved: Entry, version: Version, parameter: torch.Tensor | None) -> "Transfer":
        fits = parameter is not None and parameter.ndim and parameter.shape == shape_of(saved, version)
        return cls(
            saved.name, saved, parameter=parameter if fits and parts.is_on_device(parameter) else None, is_new=True
        )

    def allocate(self, version: Version) -> torch.Tensor:
        """Return the tensor that torch reads the entry into."""
        assert isinstance(self.saved, Entry)
        entry = version.entries[self.saved.name]
        dtype = entry.properties.dtype
        if self.parameter is not None:
            self.target = parts.blank_like(self.parameter, dtype)
        elif self.is_new:
            self.target = torch.empty(entry.size, dtype=dtype, device="cpu")
        self.host = parts.HostBuffers(self.target, dtype)
        return self.host.destination

    def convert(self) -> None:
        dtype = self.target.dtype
        if self.host is None:
            assert isinstance(self.saved, torch.Tensor)
            self.loaded = _converted(self.saved.detach().cpu(), dtype, self.name)
        else:
            self.host.destination = None
            self.host.buffers = {box: _converted(buffer, dtype, self.name) for box, buffer in self.host.buffers.items()}

    def upload(self) -> None:
        if self.host is not None:
            self.loaded, self.host = self.host.joined(), None
        if self.is_new and self.parameter is None:
            assert isinstance(self.saved, Entry) and self.loaded is not None
            self.target, self.loaded = self.loaded.to("xla" if self.saved.on_device else "cpu"), None

    @torch.no_grad()
    def apply(self) -> None:
        if self.loaded is not None:
            self.before = None if self.is_new else self.target.clone()
            self.target.copy_(self.loaded)
            self.loaded = None

    @torch.no_grad()
    def undo(self) -> None:
        if self.before is not None:
            self.target.copy_(self.before)


def read(transfers: list[Transfer], version: Version) -> None:
    version.read_into({each.saved.name: each.allocate(version) for each in transfers if isinstance(each.saved, Entry)})
    first_by_place: dict[Any, Transfer] = {}
    for each in transfers:
        each.convert()
    for each in transfers:
        tensor = each.target
        if not each.is_new and tensor.numel() and type(tensor) in (torch.Tensor, torch.nn.Parameter):
            place = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            if (first := first_by_place.setdefault(place, each)) is not each:
                _require_equal(first, each)
                each.host = each.loaded = None  # tied weights are written once


def _require_equal(first: Transfer, second: Transfer) -> None:
    def contents(transfer: Transfer) -> dict[Any, Any]:
        buffers: dict[Any, Any] = transfer.host.buffers if transfer.host else {None: transfer.loaded}
        return {box: buffer.contiguous().view(-1).view(torch.uint8) for box, buffer in buffers.items()}  # NaN is NaN

    ours, theirs = contents(first), contents(second)
    if not all(torch.equal(ours[box], theirs[box]) for box in ours.keys() & theirs.keys()):
        raise ValueError(
            f"Cannot load {first.name} and {second.name}: they are one tensor, but their saved values differ."
        )


def _converted(values: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """Floating-point numbers may be rounded. Nothing else may be lost."""
    if values.dtype == dtype:
        return values
    if dtype.is_complex or not values.is_complex():
        result = values.to(dtype)
        if dtype.is_floating_point or dtype.is_complex or _is_exact(result, values):
            return result
    raise ValueError(f"Cannot load {name}: its {dtype} cannot hold the {values.dtype} values that were saved.")


def _is_exact(result: torch.Tensor, values: torch.Tensor) -> bool:
    """The way back alone would miss a sign that was lost twice."""
    return torch.equal(result.to(values.dtype), values) and torch.equal(result.double(), values.double())
