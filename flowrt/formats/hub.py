"""Models named `hf://[models/]owner/repo[@revision]/path`, fetched into the Hugging Face cache."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from flowrt.errors import Fail, InvalidArgument, NoSuchFile
from flowrt_kernels.interrupts import import_whole

SCHEME = "hf://"
_ADDRESS = re.compile(
    r"(?:(?P<kind>model|dataset|space|kernel|bucket)s/)?+(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:pr/\d+|convert/[^/]+)|[^/]+))?/(?P<path>.+)"
)


@dataclass(frozen=True)
class HubFile:
    repository: str
    revision: str | None
    path: PurePosixPath
    kind: str = "model"

    @staticmethod
    def parse(address: str) -> HubFile:
        match = _ADDRESS.fullmatch(address.removeprefix(SCHEME))
        if not match or {"", ".", ".."} & set(match["path"].split("/")):
            raise InvalidArgument(
                f"a model on the hub is named hf://owner/repo[@revision]/path, got {address!r}"
            )
        repository, revision, path, kind = match.group("repository", "revision", "path", "kind")
        if kind == "bucket":
            raise InvalidArgument(
                f"{address!r} is in a bucket, and only repositories are read; download it first"
            )
        revision = revision and unquote(revision)
        return HubFile(repository, revision, PurePosixPath(path), kind or "model")

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        prefix = "" if self.kind == "model" else f"{self.kind}s/"
        return f"{SCHEME}{prefix}{self.repository}{revision}/{self.path}"

    def neighbour(self, name: str, downloaded: Path) -> HubFile:
        """Another file of the commit that `downloaded` came from, even if the branch has moved."""
        commit = downloaded.parents[len(self.path.parts) - 1].name
        return replace(self, revision=commit, path=self.path.parent / name)

    def download(self) -> Path:
        import_whole("huggingface_hub.file_download")
        from huggingface_hub import errors, hf_hub_download

        failed = f"cannot fetch {str(self)!r}"
        try:
            file = hf_hub_download(
                self.repository, str(self.path), repo_type=self.kind, revision=self.revision
            )
        except errors.HFValidationError as error:
            raise InvalidArgument(f"{failed}: {error}") from error
        except errors.LocalEntryNotFoundError as error:
            reason = _first_line(error.__cause__ or error)
            raise Fail(
                f"{failed}: it is not cached, and the hub did not give it: {reason}"
            ) from error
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
        return Path(file)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
