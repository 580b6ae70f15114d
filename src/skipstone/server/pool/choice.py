"""Which model answers a request: the one that it names, if that has its route."""

from skipstone.load_options import ModelTask
from skipstone.protocols.errors import ApiError
from skipstone.protocols.pooling.tasks import KINDS, able_tasks, wrong_task
from skipstone.server.pool.models import ModelPool, PooledModel

_EXAMPLES: dict[ModelTask, str] = {
    "generate": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "score": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


async def choose(pool: ModelPool, name: str | None, wanted: ModelTask | None) -> PooledModel:
    """With no task `wanted`, any kind of model will do.

    A model that has yet to be downloaded passes, so check it again once it is loaded.
    """
    if wanted is None:
        return await pool.find(name)
    default = await _default(pool, wanted) if not name or pool.answers_any_name else None
    pooled = await pool.find(name, default)
    task = await pool.task(pooled.name)
    if task is None and not (name or default):  # Nothing says that this download would serve.
        raise ApiError(400, f"Name {KINDS[wanted]} as `model`.", param="model")
    if task and task not in able_tasks(wanted):
        raise await refusal(pool, pooled.name, task, wanted)
    return pooled


async def refusal(pool: ModelPool, name: str, task: ModelTask, wanted: ModelTask) -> ApiError:
    remedy = (
        "This server has none. Add one to its models, as in "
        f"`skipstone serve MODEL {_EXAMPLES[wanted]}`."
    )
    if default := await _default(pool, wanted):
        remedy = f"Name {default!r} as `model`, or leave `model` out."
    return wrong_task(name, task, wanted, remedy)


async def _default(pool: ModelPool, wanted: ModelTask) -> str | None:
    """The first model made for the task, or else the first that can do it.

    An embedder is kept once chosen, since a later download must not change what makes the vectors.
    """
    if wanted == "generate":
        return await _first(pool, wanted)
    if wanted not in pool.defaults:
        for task in able_tasks(wanted):
            if name := await _first(pool, task):
                return pool.defaults.setdefault(wanted, name)
    return pool.defaults.get(wanted)


async def _first(pool: ModelPool, wanted: ModelTask) -> str | None:
    async def first_of(names: list[str]) -> str | None:
        for name in names:
            if (await pool.task(name) or "generate") == wanted:
                return name
        return None

    # Listing the others reads the disk, and one of these usually serves.
    usual = [pool.default, *(model.name for model in pool.residents)]
    return await first_of(usual) or await first_of([*await pool.listing()])
