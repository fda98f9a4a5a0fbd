"""A checkpoint's folder: numbered versions in the format of torch.distributed.checkpoint, with checksums.

torch writes a version's `.metadata` last, by a rename, so a version is complete if it has one. We add three things,
which torch's own readers ignore and release 0.1.0 did not write: a CRC-32 on the record of each stored item, an
attribute with the state's outline, and after the pickle a seal with the CRC-32 of the pickle itself.
"""

import contextlib
import functools
import io
import os
import pickle
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex

_VERSION = "version-"
_SEAL = b"PJRTCRC1"
_SEAL_BYTES = len(_SEAL) + 4
_BLOCK_BYTES = 1 << 24
_LARGEST_PLAIN_ZIP = 1 << 31  # beyond it come the ZIP64 extensions, where torch's writer and zipfile may disagree


def _versions(root: Path) -> dict[int, Path]:
    named = {path.name.removeprefix(_VERSION): path for path in root.glob(f"{_VERSION}*")}
    return {int(number): path for number, path in named.items() if number.isdecimal()}


def next_version(root: Path) -> str:
    return f"{_VERSION}{max(_versions(root), default=0) + 1}"


def last_complete_version(root: Path) -> str | None:
    complete = [path for _, path in sorted(_versions(root).items()) if (path / ".metadata").exists()]
    return complete[-1].name if complete else None


def remove_other_versions(version: Path) -> None:
    """Only the files that a save writes are removed, as a folder of such a name may be the user's own."""
    for folder in (version, version.parent):  # the new names must reach the disk before the old files leave it
        with contextlib.suppress(OSError):  # some file systems cannot flush a folder
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
    for older in _versions(version.parent).values():
        if older != version and older.is_dir() and not older.is_symlink():
            for path in (older / ".metadata", older / ".metadata.tmp", *older.glob("*.distcp")):
                path.unlink(missing_ok=True)
            if not any(older.iterdir()):
                older.rmdir()


def write(values: dict[str, Any], outline: Any, version: Path) -> None:
    """Every process calls this, and every one raises if any fails."""
    _run(dcp.save, dcp.DefaultSavePlanner, values, version, storage_writer=_Writer(version, outline))


def _run(function: Callable[..., Any], planner: type, values: dict[str, Any], version: Path, **options: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            function(values, planner=planner(flatten_state_dict=False, flatten_sharded_tensors=False), **options)
        except dcp.CheckpointException as error:  # not an Exception, so no ordinary handler would see it
            rank, (cause, _) = min(error.failures.items())
            if not isinstance(cause, Exception):  # such as Ctrl-C
                raise cause from None
            where = "" if options.get("no_dist") else f" on rank {rank}"
            raise RuntimeError(f"The checkpoint {version} failed{where}: {cause}") from cause


def _checksum(blocks: Iterable[bytes]) -> bytes:
    """Return a checksum.

    An int's pickle would vary in length, and each new length that the processes exchange compiles.
    """
    return functools.reduce(lambda crc, block: zlib.crc32(block, crc), blocks, 0).to_bytes(4, "little")


def _seal_of(pickled: bytes) -> bytes:
    return _SEAL + _checksum([pickled])


class _SealingFileSystem(filesystem.FileSystem):
    def __init__(self, outline: Any) -> None:
        self._outline = outline

    def rename(self, path: Any, new_path: Any) -> None:
        """torch renames only the metadata. It gets the outline only now, as torch 2.11 writes a copy without it."""
        metadata = pickle.loads(Path(path).read_bytes())
        metadata.torch_pjrt_outline = self._outline
        with open(path, "wb") as file:
            file.write((pickled := pickle.dumps(metadata)) + _seal_of(pickled))
            file.flush()
            os.fsync(file.fileno())
        super().rename(path, new_path)


class _Writer(dcp.FileSystemWriter):
    def __init__(self, version: Path, outline: Any) -> None:
        super().__init__(version)
        self.fs = _SealingFileSystem(outline)

    def write_data(self, plan: Any, planner: Any) -> Any:
        written = super().write_data(plan, planner)
        places = [result.storage_data for result in written.wait()]
        for name in {place.relative_path for place in places}:
            with open(self.path / name, "rb") as file:
                for place in (place for place in places if place.relative_path == name):
                    file.seek(place.offset)
                    remaining = range(place.length, 0, -_BLOCK_BYTES)
                    place.crc32 = _checksum(file.read(min(count, _BLOCK_BYTES)) for count in remaining)
        return written

    def finish(self, metadata: Metadata, results: list[list[Any]]) -> None:
        for name in {result.storage_data.relative_path for of_rank in results for result in of_rank}:
            if not (self.path / name).exists():
                raise RuntimeError(f"Another process wrote {name}, which is not here. All must reach the same folder.")
        super().finish(metadata, results)


class Version(dcp.FileSystemReader):
    """A complete version. It checks whatever it reads, and raises RuntimeError if that is damaged."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._reading(".metadata"):
            content = (path / ".metadata").read_bytes()
            is_sealed = content[-_SEAL_BYTES:].startswith(_SEAL)
            if is_sealed and content[-_SEAL_BYTES:] != _seal_of(content[:-_SEAL_BYTES]):
                raise ValueError("its checksum is wrong")
            self._described = pickle.loads(content)
            self.outline = getattr(self._described, "torch_pjrt_outline", None)
            if self.outline is not None and not is_sealed:
                raise ValueError("its checksum is missing")
            self.entries: dict[str, Any] = self._described.state_dict_metadata

    def value(self, name: str) -> Any:
        """Return what was pickled under this name."""
        place = self._described.storage_data[MetadataIndex(name)]
        with self._reading(name), open(self.path / place.relative_path, "rb") as file:
            return torch.load(self._slice_file(file, place), weights_only=False)

    def read_into(self, tensors: dict[str, torch.Tensor]) -> None:
        _run(dcp.load, dcp.DefaultLoadPlanner, tensors, self.path, storage_reader=self, no_dist=True)

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return self._described

    def _slice_file(self, file: Any, place: Any) -> io.BytesIO:
        """torch reads each item through this method."""
        file.seek(place.offset)
        item = file.read(place.length)
        if len(item) < place.length:
            raise ValueError(f"{place.relative_path} is damaged: it ends before byte {place.offset + place.length}")
        if not (_checksum([item]) == place.crc32 if hasattr(place, "crc32") else _has_sound_records(item)):
            raise ValueError(f"{place.relative_path} is damaged: the item at byte {place.offset} fails its checksum")
        return io.BytesIO(item)

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # above all not FileNotFoundError, which tells a program to start afresh
            raise RuntimeError(f"Cannot read {what} of the checkpoint {self.path}: {error}") from error


def _has_sound_records(item: bytes) -> bool:
    """An item with no checksum of ours is still a ZIP archive, whose records have one unless the user turned it off."""
    if len(item) >= _LARGEST_PLAIN_ZIP:
        return True
    try:
        with zipfile.ZipFile(io.BytesIO(item)) as archive:
            return not any(record.CRC for record in archive.infolist()) or archive.testzip() is None
    except zipfile.BadZipFile:
        return False
