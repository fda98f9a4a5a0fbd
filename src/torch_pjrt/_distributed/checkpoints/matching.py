"""Pairs a state with a checkpoint's outline, and refuses what does not fit. Nothing changes until `Load.apply`."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from torch_pjrt._distributed.checkpoints import outlines, tensors
from torch_pjrt._distributed.checkpoints.files import Version
from torch_pjrt._distributed.checkpoints.outlines import Entry, Keys, dotted, has_state, holds, is_sequence

Later = Callable[[], Any]  # puts the loaded values in their places, and returns what belongs in this one


class Load:
    def __init__(self, state: MutableMapping[Any, Any], version: Version) -> None:
        self._version = version
        self._transfers: list[tensors.Transfer] = []
        self._missing: list[str] = []
        self._undo: list[Callable[[], Any]] = []
        self._errors: list[Exception] = []
        given = dict(state.items())
        if version.outline is None:
            saved = outlines.inferred(version.entries, given)
        else:
            saved = outlines.restored(version.outline, given)
        self._finish = self._mapping(state, saved, (), in_place=True)
        if self._missing:
            raise KeyError(f"The checkpoint in {version.path.parent} lacks {', '.join(self._missing)}.")

    def read(self) -> None:
        tensors.read(self._transfers, self._version)

    def upload(self) -> None:
        for transfer in self._transfers:
            transfer.upload()

    def apply(self) -> None:
        """It goes on after an error, so that all processes record the same ops. `undo` then takes it all back."""
        for transfer in self._transfers:
            self._change(transfer.apply, transfer.undo)
        self._finish()
        if self._errors:
            raise self._errors[0]

    def undo(self) -> None:
        for step in self._undo:  # the tensors come first, as the objects' old states refer to them
            with contextlib.suppress(Exception):  # what refused the change may refuse this too
                step()

    def forget(self) -> None:
        """Drop the tensors' old values. Their copies were only recorded, and now never run."""
        for transfer in self._transfers:
            transfer.before = None

    def _change(self, step: Callable[[], Any], undo: Callable[[], Any]) -> None:
        self._undo.append(undo)
        try:
            step()
        except Exception as error:
            self._errors.append(error)

    def _opened(self, saved: Any) -> Any:
        """Return a plain value itself. A tensor stays an entry."""
        is_plain = isinstance(saved, Entry) and not hasattr(self._version.entries[saved.name], "size")
        return self._version.value(saved.name) if is_plain else saved

    def _match(self, target: Any, saved: Any, keys: Keys, in_place: bool) -> Later:
        """Containers change `in_place`, except within a `state_dict()`, where that is their owner's business."""
        saved = self._opened(saved)
        if isinstance(target, torch.Tensor):
            if not isinstance(saved, Entry | torch.Tensor):
                raise _mismatch(target, saved, keys)
            self._transfers.append(tensors.Transfer.into(target, saved, self._version, dotted(keys)))
            return lambda: target
        if has_state(target):
            return self._object(target, saved.state_dict() if has_state(saved) else saved, keys)
        if isinstance(target, Mapping) and isinstance(saved, Mapping):
            return self._mapping(target, saved, keys, in_place and isinstance(target, MutableMapping))
        if is_sequence(target) and is_sequence(saved) and self._goes_item_by_item(target, saved):
            return self._sequence(target, saved, keys, in_place)
        if holds(target, lambda tensor: tensor.requires_grad or not is_sequence(target)):
            raise _mismatch(target, saved, keys)
        return self._new(saved)

    def _new(self, saved: Any, parameter: torch.Tensor | None = None) -> Later:
        """Return a value that has no counterpart in the state. Tensors of the parameter's shape are split as it is."""
        if isinstance(saved, Entry):
            value = self._opened(saved)
            if value is not saved:
                return lambda: value
            self._transfers.append(transfer := tensors.Transfer.new(saved, self._version, parameter))
            return lambda: transfer.target
        if not outlines.has_entries(saved):
            return lambda: saved
        if is_sequence(saved):
            items = [self._new(item, parameter) for item in saved]
            return lambda: outlines.like(saved, (item() for item in items))
        values = {key: self._new(item, parameter) for key, item in saved.items()}
        return lambda: _with(saved, {key: value() for key, value in values.items()})

    def _mapping(self, target: Any, saved: Mapping[Any, Any], keys: Keys, in_place: bool) -> Later:
        before = dict(target.items())
        self._missing += [dotted((*keys, key)) for key in before if key not in saved]
        values = {
            key: self._match(before[key], item, (*keys, key), in_place) if key in before else self._new(item)
            for key, item in saved.items()
        }

        def put(items: dict[Any, Any]) -> None:
            for key in [key for key in target if key not in items]:
                del target[key]
            for key, item in items.items():
                if key not in target or target[key] is not item:
                    target[key] = item

        def finish() -> Any:
            after = {key: value() for key, value in values.items()}
            if not in_place:
                return _with(target, after)
            self._change(functools.partial(put, after), functools.partial(put, before))
            return target

        return finish

    def _goes_item_by_item(self, target: Any, saved: Any) -> bool:
        """A list of modules or parameters does. One of other tensors may be a history, which is then replaced."""
        if len(target) != len(saved) or not holds(target, lambda _: True):
            return False
        return holds(target, lambda tensor: tensor.requires_grad) or all(
            tensors.shape_of(other, self._version) == item.shape
            for item, other in zip(target, saved)
            if isinstance(item, torch.Tensor)
        )

    def _sequence(self, target: Any, saved: Any, keys: Keys, in_place: bool) -> Later:
        before = list(target)
        items = [self._match(*pair, (*keys, index), in_place) for index, pair in enumerate(zip(target, saved))]

        def finish() -> Any:
            after = [item() for item in items]
            if not in_place or isinstance(target, tuple):
                return outlines.like(target, after)
            put = functools.partial(target.__setitem__, slice(None))
            self._change(functools.partial(put, after), functools.partial(put, before))
            return target

        return finish

    def _object(self, target: Any, saved: Any, keys: Keys) -> Later:
        if not hasattr(target, "load_state_dict"):
            raise TypeError(f"Cannot load {dotted(keys)}: a {type(target).__name__} has no load_state_dict.")
        before, load = _snapshot(target.state_dict()), target.load_state_dict
        if isinstance(before, Mapping) and not isinstance(saved, Mapping):
            raise _mismatch(target, saved, keys)
        if isinstance(target, torch.nn.Module) and (extra := [str(key) for key in saved if key not in before]):
            warnings.warn(f"{dotted(keys)} has no {', '.join(extra)}, so those are not loaded.", stacklevel=2)
            saved = {key: value for key, value in saved.items() if key in before}
        if isinstance(target, torch.optim.Optimizer) and {"state", "param_groups"} <= before.keys():
            state, load = self._optimizer(target, saved, keys), functools.partial(_load_optimizer, target, keys)
        else:
            state = self._match(before, saved, keys, in_place=False)

        def finish() -> Any:
            self._change(functools.partial(load, state()), functools.partial(target.load_state_dict, before))
            return target

        return finish

    def _optimizer(self, optimizer: torch.optim.Optimizer, saved: Mapping[Any, Any], keys: Keys) -> Later:
        """A new optimizer has no state yet, so the checkpoint says what there is."""
        if missing := [dotted((*keys, key)) for key in ("state", "param_groups") if key not in saved]:
            self._missing += missing
            return dict
        groups, refusal = self._opened(saved["param_groups"]), f"Cannot load {dotted(keys)}"
        indices = [self._opened(group["params"]) for group in groups]
        ours, theirs = [len(group["params"]) for group in optimizer.param_groups], list(map(len, indices))
        if ours != theirs:
            raise ValueError(f"{refusal}: its groups have {ours} parameters, and the checkpoint's have {theirs}.")
        parameters = {i: p for ids, group in zip(indices, optimizer.param_groups) for i, p in zip(ids, group["params"])}
        # Other optimizers may keep tensors of any shape.
        if type(optimizer).__module__.startswith("torch.optim") and not isinstance(optimizer, torch.optim.LBFGS):
            for index in saved["state"].keys() & parameters.keys():
                wanted = parameters[index].shape
                for field, item in saved["state"][index].items():
                    shape = tensors.shape_of(item, self._version)
                    if shape and (len(shape) != len(wanted) or any(a not in (1, b) for a, b in zip(shape, wanted))):
                        raise RuntimeError(
                            f"{refusal}: Size mismatch between the saved {field} of parameter {index}, "
                            f"{list(shape)}, and that parameter, {list(wanted)}."
                        )
        state = {index: self._new(item, parameters.get(index)) for index, item in saved["state"].items()}
        rest = self._new({key: item for key, item in saved.items() if key != "state"})
        return lambda: {**rest(), "state": {index: value() for index, value in state.items()}}


def _load_optimizer(optimizer: torch.optim.Optimizer, keys: Keys, state: dict[str, Any]) -> None:
    """Only afterwards can the settings be checked, as loading adds those that an older torch did not have."""
    needed = [group.keys() & optimizer.defaults.keys() for group in optimizer.param_groups]
    optimizer.load_state_dict(state)
    if lacking := {name for names, group in zip(needed, optimizer.param_groups) for name in names - group.keys()}:
        raise ValueError(
            f"Cannot load {dotted(keys)}: the checkpoint is of another optimizer than {type(optimizer).__name__}, "
            f"with no {', '.join(sorted(lacking))}."
        )


def _with(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    """Return a copy with these items set. It keeps the type and the attributes, of which a module's state has one."""
    result = copy.copy(mapping) if isinstance(mapping, dict) else dict(mapping)
    for key, item in items.items():
        result[key] = item
    return result


def _snapshot(state: Any) -> Any:
    """Return the state in containers of its own, which loading cannot change."""
    if isinstance(state, Mapping):
        return _with(state, {key: _snapshot(item) for key, item in state.items()})
    return outlines.like(state, map(_snapshot, state)) if is_sequence(state) else state


def _mismatch(target: Any, saved: Any, keys: Keys) -> TypeError:
    def described(value: Any) -> str:
        kind = "Tensor" if isinstance(value, Entry) else type(value).__name__
        return f"{kind} of {len(value)}" if is_sequence(value) else kind

    return TypeError(f"Cannot load {dotted(keys)}: it is a {described(target)}, but a {described(saved)} was saved.")
