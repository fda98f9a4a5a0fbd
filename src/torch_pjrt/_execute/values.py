"""What storages hold. A storage is a mutable cell; the value in it never changes."""

from dataclasses import dataclass
from typing import Any

from torch_pjrt._graph.array_types import POISONED, ArrayType
from torch_pjrt._shim import native

Value = native.Value


@dataclass(eq=False)
class Failure:
    """An error that is kept, to be raised wherever its victims are read."""

    error_type: type[Exception]
    message: str
    cause: BaseException | None = None
    was_raised: bool = False

    def exception(self, note: str = "") -> Exception:
        self.was_raised = True
        error = self.error_type(self.message + note)
        error.__cause__ = self.cause
        return error


def value_with(array: Any, sharding: Any = None, pinned: bool = False) -> Value:
    value = Value()
    value.array, value.type, value.pinned = array, ArrayType.of(array, sharding), pinned
    return value


def poison(value: Value, failure: Failure) -> Value:
    value.array, value.type, value.failure = None, POISONED, failure
    return value
