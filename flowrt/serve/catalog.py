"""The models of a server. A name from a request is only ever a key of this table."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request

from flowrt.errors import InvalidArgument
from flowrt.serve.failures import listed, quoted
from flowrt.serve.models.base import ServedModel

_Model = TypeVar("_Model", bound=ServedModel)


class Catalog:
    def __init__(self, models: Iterable[ServedModel]) -> None:
        self._versions: dict[str, dict[str, ServedModel]] = {}
        for model in sorted(models, key=lambda model: int(model.version)):
            check_name(model.name)
            versions = self._versions.setdefault(model.name, {})
            if versions.setdefault(model.version, model) is not model:
                raise InvalidArgument(f"two models are named {model.name!r}")
        if not self._versions:
            raise InvalidArgument("there is no model to serve")

    def __iter__(self) -> Iterator[ServedModel]:
        return (model for versions in self._versions.values() for model in versions.values())

    def newest(self) -> list[ServedModel]:
        return [*map(self.find, self._versions)]

    def versions(self, name: str) -> dict[str, ServedModel]:
        """From the oldest to the newest."""
        if name not in self._versions:
            known = listed(self._versions)
            raise HTTPException(404, f"no model is named {quoted(name)}; the server has {known}")
        return self._versions[name]

    def find(self, name: str, version: str | None = None) -> ServedModel:
        versions = self.versions(name)
        if version is None:
            return next(reversed(versions.values()))
        if version not in versions:
            message = f"{name!r} has no version {quoted(version)}; it has {', '.join(versions)}"
            raise HTTPException(404, message)
        return versions[version]

    def in_path(self, request: Request) -> ServedModel:
        return self.find(request.path_params["name"], request.path_params.get("version"))

    def only_for(self, task: str) -> Callable[[Request], ServedModel | None]:
        """If just one model does the task, a request's body need not be read to find it."""
        able = [model for model in self.newest() if model.does(task)]
        return lambda request: able[0] if len(able) == 1 else None

    def for_task(self, name: str | None, kind: type[_Model], task: str) -> _Model:
        """The model of this name, or without a name the only one that does the task."""
        able = {m.name: m for m in self.newest() if isinstance(m, kind) and m.does(task)}
        if name is None and len(able) == 1:
            return next(iter(able.values()))
        if name in able:
            return able[name]
        if name is not None:
            self.versions(name)
        problem = "name a model in the field 'model'" if name is None else f"{name!r} cannot {task}"
        if able:
            raise InvalidArgument(f"{problem}; those that can {task} are {listed(able)}")
        raise InvalidArgument(f"no model here can {task}; serve one with --pipeline {task}")


def check_name(name: str) -> None:
    if not re.fullmatch(r"[^/\\?#%]+", name) or not name.isprintable() or name in (".", ".."):
        raise InvalidArgument(
            f"a model's name is one part of a URL, so it cannot be {name!r}; "
            "give it another, as in NAME=MODEL"
        )
