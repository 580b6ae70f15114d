"""`/v1/models`: what a request may name as its `model`."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from skipstone.server.served import ServedModels
from skipstone.server.wire import JsonResponse


async def list_models(request: Request) -> Response:
    models = ServedModels.of(request)
    entries = [
        {
            "id": model.name,
            "object": "model",
            "created": models.created,
            "owned_by": "skipstone",
            "max_model_len": model.max_model_len,
            "status": {"value": "loaded"},
        }
        for model in models.loaded
    ]
    return JsonResponse({"object": "list", "data": entries})


ROUTES = [Route("/v1/models", list_models, methods=["GET"])]
