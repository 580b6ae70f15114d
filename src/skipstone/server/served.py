"""The models that a server answers for, by the names that requests give."""

import time

from starlette.requests import Request

from skipstone.loaded import LoadedModel
from skipstone.server.errors import ApiError


class ServedModels:
    """Routes get their model here, so that none of them knows how many there are."""

    def __init__(self, default: LoadedModel) -> None:
        self._default = default
        self.created = int(time.time())

    @staticmethod
    def of(request: Request) -> "ServedModels":
        models: ServedModels = request.app.state.models
        return models

    @property
    def loaded(self) -> list[LoadedModel]:
        """The default model is first."""
        return [self._default]

    async def get(self, name: str | None) -> LoadedModel:
        """The model of that name. A request that names none gets the default."""
        if name and name != self._default.name:
            raise ApiError(
                404,
                f"The model {name[:200]!r} is not served here. "
                f"Name {self._default.name!r}, or leave `model` out.",
                param="model",
                code="model_not_found",
            )
        return self._default
