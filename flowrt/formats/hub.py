"""Models named `hf://[models/]owner/repo[@revision]/path`, fetched into the Hugging Face cache."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from flowrt.errors import Fail, InvalidArgument, NoSuchFile
from flowrt_kernels.interrupts import import_whole

SCHEME = "hf://"
_WAIT = 30  # seconds for a repository's list of files
_ADDRESS = re.compile(
    r"(?:(?P<kind>model|dataset|space|kernel|bucket)s/)?+(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr/\d+|convert/[^/]+)|[^/]+))?(?:/(?P<path>.+))?"
)


@dataclass(frozen=True)
class HubFile:
    repository: str
    revision: str | None
    path: PurePosixPath
    kind: str = "model"

    @staticmethod
    def parse(address: str, *, is_folder: bool = False) -> HubFile:
        """A folder may be the whole repository, which has no path."""
        match = _ADDRESS.fullmatch(address.removeprefix(SCHEME))
        parts = [""] if not match else match["path"].split("/") if match["path"] else []
        if not match or not (parts or is_folder) or {"", ".", ".."} & set(parts):
            form = f"hf://owner/repo[@revision]{'[/path]' if is_folder else '/path'}"
            raise InvalidArgument(f"a model on the hub is named {form}, got {address!r}")
        repository, revision, path, kind = match.group("repository", "revision", "path", "kind")
        if kind == "bucket":
            raise InvalidArgument(
                f"{address!r} is in a bucket, and only repositories are read; download it first"
            )
        revision = revision and unquote(revision)
        return HubFile(repository, revision, PurePosixPath(path or ""), kind or "model")

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        prefix = "" if self.kind == "model" else f"{self.kind}s/"
        return f"{SCHEME}{prefix}{self.repository}{revision}/{self.path}"

    def neighbour(self, name: str, downloaded: Path) -> HubFile:
        """Another file of the commit that `downloaded` came from, even if the branch has moved."""
        commit = downloaded.parents[len(self.path.parts) - 1].name
        return replace(self, revision=commit, path=self.path.parent / name)

    def download(self) -> Path:
        with _fetching(str(self)) as library:
            file = library.hf_hub_download(
                self.repository, str(self.path), repo_type=self.kind, revision=self.revision
            )
        return Path(file)


class HubFolder:
    """A folder of a repository, whose files are downloaded one at a time as they are needed."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._root = root = HubFile.parse(address, is_folder=True)
        try:
            with _fetching(address) as library:
                info = library.HfApi().repo_info(
                    root.repository, revision=root.revision, repo_type=root.kind, timeout=_WAIT
                )
            self._paths = {PurePosixPath(file.rfilename) for file in info.siblings}
        except Fail as error:
            if not (cached := self._cached_paths()):
                raise
            logging.getLogger("flowrt").warning("%s; using the files that are cached", error)
            self._paths = cached

    def _cached_paths(self) -> set[PurePosixPath]:
        from huggingface_hub import errors, scan_cache_dir

        root = self._root
        try:
            repositories = scan_cache_dir().repos
        except errors.CacheNotFound:
            return set()
        return {
            PurePosixPath(file.file_path.relative_to(commit.snapshot_path).as_posix())
            for each in repositories
            if (each.repo_id, each.repo_type) == (root.repository, root.kind)
            for commit in each.revisions
            if (root.revision or "main") in {commit.commit_hash, *commit.refs}
            for file in commit.files
        }

    def has(self, name: str) -> bool:
        return self._root.path / name in self._paths

    def listing(self, folder: str) -> list[str]:
        return [path.name for path in self._paths if path.parent == self._root.path / folder]

    def source(self, name: str) -> str:
        return f"{self._address}/{name}"

    def download(self, name: str) -> Path:
        return HubFile.parse(self.source(name)).download()


@contextmanager
def _fetching(address: str) -> Iterator[Any]:
    """Gives the hub's library, and turns its errors into flowrt's."""
    import_whole("huggingface_hub.file_download")
    import_whole("huggingface_hub.hf_api")
    from huggingface_hub import errors

    failed = f"cannot fetch {address!r}"
    try:
        yield import_whole("huggingface_hub")
    except errors.HFValidationError as error:
        raise InvalidArgument(f"{failed}: {error}") from error
    except errors.LocalEntryNotFoundError as error:
        reason = _first_line(error.__cause__ or error)
        raise Fail(f"{failed}: it is not cached, and the hub did not give it: {reason}") from error
    except errors.GatedRepoError as error:
        remedy = "accept its terms on the hub, then log in with `hf auth login`"
        raise NoSuchFile(f"{failed}: the repository is gated; {remedy}") from error
    except errors.RepositoryNotFoundError as error:
        remedy = "if it is private, log in with `hf auth login`"
        raise NoSuchFile(f"{failed}: no such repository; {remedy}") from error
    except errors.RevisionNotFoundError as error:
        raise NoSuchFile(f"{failed}: the repository has no such revision") from error
    except errors.EntryNotFoundError as error:
        raise NoSuchFile(f"{failed}: the repository has no such file") from error
    except Exception as error:  # the classes of its HTTP client change between releases
        raise Fail(f"{failed}: {_first_line(error)}") from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
