"""A state's outline: its nested containers, with an `Entry` in the place of each tensor and plain value.

torch's format has only a flat name for each entry. Names cannot tell the key "a.b" from a's "b", or 1 from "1", and
say nothing of an empty dict, so a checkpoint also stores the outline.
"""

import collections
import pickle
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

Keys = tuple[Any, ...]  # the way from the top of a state to one of its values
_FORMAT = 1


@dataclass(frozen=True)
class Entry:
    name: str
    on_device: bool = False


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def has_state(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and not isinstance(value, type)


def is_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make"))


def like(sequence: Any, items: Iterable[Any]) -> Any:
    return getattr(sequence, "_make", type(sequence))(items)


def new_mapping(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return an empty mapping that any process can unpickle, and of the same type if that is a standard one."""
    if type(mapping) is collections.defaultdict and mapping.default_factory in (list, dict, set, int, float):
        return collections.defaultdict(mapping.default_factory)
    return type(mapping)() if type(mapping) in (collections.OrderedDict, collections.Counter) else {}  # type: ignore[return-value]


def holds(value: Any, is_wanted: Callable[[Any], bool]) -> bool:
    """Return whether there is an object with a `state_dict`, or a wanted tensor, anywhere in `value`."""
    if isinstance(value, torch.Tensor):
        return is_wanted(value)
    items = value.values() if isinstance(value, Mapping) else value if is_sequence(value) else ()
    return has_state(value) or any(holds(item, is_wanted) for item in items)


def has_entries(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if is_sequence(value) else ()
    return isinstance(value, Entry) or any(map(has_entries, items))


def split(value: Any, leaves: dict[Keys, Any], keys: Keys = ()) -> Any:
    """Put the tensors and plain values in `leaves`. In the outline, each is for now whether it is on the device."""
    value = value.state_dict() if has_state(value) else value
    if isinstance(value, Mapping):
        outline = new_mapping(value)
        for key, item in value.items():
            if not isinstance(key, str | int) and pickle.loads(pickle.dumps(key)) not in {key}:
                raise TypeError(
                    f"A key of {dotted(keys) or 'the state'} is a {type(key).__name__}, which no load finds."
                )
            outline[key] = split(item, leaves, (*keys, key))
        return outline
    if is_sequence(value) and holds(value, lambda _: True):
        return like(value, (split(item, leaves, (*keys, index)) for index, item in enumerate(value)))
    leaves[keys] = value
    return isinstance(value, torch.Tensor) and value.is_xla


def merged(first: Any, second: Any) -> Any:
    """Processes may have keys of their own."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key, item in second.items():
            first[key] = merged(first[key], item) if key in first else item
    return first


def _mapped(outline: Any, function: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    if isinstance(outline, dict):
        result = new_mapping(outline)
        for key, item in outline.items():
            result[key] = _mapped(item, function, (*keys, key))
        return result
    if is_sequence(outline):
        return like(outline, (_mapped(item, function, (*keys, index)) for index, item in enumerate(outline)))
    return function(keys, outline)


def stored(outline: dict[Any, Any]) -> tuple[dict[str, Any], dict[Keys, str]]:
    """Return what the checkpoint keeps of an outline from `split`, and a distinct name for each entry."""
    names: dict[Keys, str] = {}
    on_device: dict[str, bool] = {}

    def name_of(keys: Keys, is_on_device: bool) -> str:
        name = dotted(keys)
        while name in on_device:
            name += "'"
        names[keys], on_device[name] = name, is_on_device
        return name

    # Pickled apart, so that loading one part of the state needs none of the other parts' classes.
    parts = {key: pickle.dumps(part) for key, part in _mapped(outline, name_of).items()}
    return {"format": _FORMAT, "parts": parts, "on_device": [name for name in on_device if on_device[name]]}, names


def restored(kept: dict[str, Any], wanted: Collection[Any]) -> dict[Any, Any]:
    """Return the outline of the wanted parts of the state, or of all if none is named."""
    if kept["format"] != _FORMAT:
        raise RuntimeError(f"This checkpoint has format {kept['format']}, from a later release. Upgrade torch-pjrt.")
    parts = {key: pickle.loads(part) for key, part in kept["parts"].items() if key in wanted or not wanted}
    on_device = set(kept["on_device"])
    return _mapped(parts, lambda _, name: Entry(name, name in on_device))


def inferred(names: Collection[str], state: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the outline that a checkpoint's names give when read along the keys of `state`, if it has only names."""
    unclaimed = dict.fromkeys(names)
    mappings: list[tuple[str, dict[Any, Any], bool]] = []  # with their names' prefix, and if they are optimizer state

    def claim(value: Any, prefix: str) -> Iterator[tuple[Any, Any]]:
        for key, item in value.items():
            name, is_optimizer = f"{prefix}{key}", isinstance(item, torch.optim.Optimizer)
            if has_state(item):
                item = {"state": {}, "param_groups": None} if is_optimizer else item.state_dict()
            if isinstance(item, Mapping) and (item or name not in unclaimed):
                outline = dict(claim(item, f"{name}."))
                if is_optimizer:
                    mappings.append((f"{name}.state.", outline["state"], True))
                mappings.append((f"{name}.", outline, False))
                yield key, outline
            elif name in unclaimed:
                del unclaimed[name]
                yield key, Entry(name)
            elif name in names:
                raise ValueError(f"Two values are named {name}, and a checkpoint of this age kept only one of them.")

    outline = dict(claim(state, ""))
    if not state:
        mappings.append(("", outline, False))
    guessed = []
    for prefix, mapping, by_parameter in sorted(mappings, key=lambda each: (len(each[0]), each[2]), reverse=True):
        for name in [name for name in unclaimed if name.startswith(prefix)]:
            del unclaimed[name]
            key = name.removeprefix(prefix)
            index, _, field = key.partition(".")
            if by_parameter and index.isdecimal() and field:
                mapping.setdefault(int(index), {})[field] = Entry(name)
            else:
                mapping[int(key) if key.isdecimal() else key] = Entry(name)
                guessed += [name] * (key.isdecimal() or "." in key)
    if guessed:
        warnings.warn(
            f"This checkpoint is too old to say what the keys of {', '.join(guessed[:5])} were. Digits are read as "
            "an int, and a dot as part of a key. To read them otherwise, put those keys in the state.",
            stacklevel=2,
        )
    return outline
