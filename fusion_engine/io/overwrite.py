"""The rule that an output never replaces an input, whatever `--overwrite` says."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from fusion_engine.io.registry import ZARR_METADATA_NAMES, is_zarr_store
from fusion_engine.runtime.errors import OutputError


class InputFiles:
    """The input files of a run, indexed so that checking an output takes constant time.

    Two paths are the same file if they resolve to one path or name one inode, as hard links and names that
    differ in case can. Instances can be pickled and used on other machines.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._resolved_paths = {path.resolve() for path in paths}
        self._paths_by_inode: dict[int, list[Path]] = {}  # device numbers differ between machines
        for path in self._resolved_paths:
            with suppress(OSError):
                self._paths_by_inode.setdefault(path.stat().st_ino, []).append(path)

    def check_output(self, path: Path) -> None:
        """Raise `OutputError` if writing to `path` would replace an input."""
        candidates = self._paths_by_inode.get(path.stat().st_ino, ()) if path.exists() else ()
        is_input = path.resolve() in self._resolved_paths or any(map(path.samefile, filter(Path.exists, candidates)))
        if is_input or (is_zarr_store(path) and not self._resolved_paths.isdisjoint(_iter_metadata_files(path))):
            raise OutputError(f"{path} is an input of this run; choose another output")


def _iter_metadata_files(store: Path) -> Iterator[Path]:
    """Yield the metadata files of `store` and of the images in it. An input store is listed by its files."""
    return (file.resolve() for file in store.rglob("*") if file.name in ZARR_METADATA_NAMES)
