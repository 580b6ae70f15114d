"""The Ray Serve application behind `serve --replicas`. Ray places, checks and scales it."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from skipstone.cluster.handle import ClusterHandle
from skipstone.cluster.recipe import Recipe
from skipstone.cluster.replica import Replica
from skipstone.cluster.router import PrefixRouter
from skipstone.errors import EngineError
from skipstone.loaded import LoadedModel

_QUIET = {"log_level": "WARNING", "enable_access_log": False}
# A range of replicas grows when each has more requests than this, and shrinks when it has fewer.
_TARGET_REQUESTS = 8
_UPSCALE_DELAY_S = 10
_DOWNSCALE_DELAY_S = 300


@contextmanager
def deployed(
    model: LoadedModel, recipe: Recipe, *, name: str, least: int, max_queue: int
) -> Iterator[None]:
    """Inside this, `model` sends its requests to replicas, of which there are at least `least`.

    An application of the same name is replaced: it is what a server that was killed has left.
    """
    deployment = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": recipe.share.cpus},
        request_router_config=RequestRouterConfig(
            request_router_class=PrefixRouter,  # type: ignore[arg-type]  # Ray mistypes it.
            request_router_kwargs={"cache_tokens": recipe.kv_tokens},
        ),
        max_ongoing_requests=max_queue,  # They wait in the engines, which know their priorities.
        health_check_period_s=2,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.2,
        max_constructor_retry_count=3,
        logging_config=_QUIET,
        **_scale(least, recipe.share.engines),
    )
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    serve.start(proxy_location="Disabled", logging_config=_QUIET)  # HTTP is the server's own.
    try:
        try:
            replicas = serve.run(deployment.bind(recipe), name=name, route_prefix=None)
        except RuntimeError as error:
            raise EngineError(
                f"The replicas did not start: {str(error).strip().splitlines()[-1]} Every node "
                "needs Skipstone installed, and the model's folder or a way to download it."
            ) from error
        first = replicas.report.remote().result()
        model.info = replace(model.info, threads=first.threads)
        model.hand_over(partial(ClusterHandle, replicas, first))
        with closing(model):
            yield
    finally:
        serve.delete(name)


def _scale(least: int, most: int) -> dict[str, Any]:
    if least == most:
        return {"num_replicas": most}
    return {
        "autoscaling_config": {
            "min_replicas": least,
            "max_replicas": most,
            "target_ongoing_requests": _TARGET_REQUESTS,
            "upscale_delay_s": _UPSCALE_DELAY_S,
            "downscale_delay_s": _DOWNSCALE_DELAY_S,
        }
    }
