"""Which model answers a request: the one that it names, if that has its route."""

from skipstone.load_options import ModelTask
from skipstone.protocols.errors import ApiError
from skipstone.protocols.pooling.tasks import CHAT, KINDS, able_tasks, wrong_task
from skipstone.server.pool.models import ModelPool
from skipstone.server.pool.slot import ModelSlot

_EXAMPLES: dict[ModelTask, str] = {
    "generate": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "score": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_NAMED_MODELS = 10  # In one error.


async def choose(pool: ModelPool, name: str | None, wanted: ModelTask | None) -> ModelSlot:
    """With no task `wanted`, any kind of model will do.

    A model that has yet to be downloaded passes, so choose again if it loads as the wrong kind.
    """
    if wanted is None:
        return await pool.find(name)
    defaults = await _defaults(pool, wanted) if not name or pool.answers_any_name else []
    if not name and len(defaults) > 1:
        raise ApiError(400, _name_one_of(defaults), param="model")
    slot = await pool.find(name, defaults[0] if defaults else None)
    kind = None if wanted == "generate" and slot.generator else await pool.kind(slot.name)
    if wanted == "generate" and (slot.generator or (kind and kind.also_generates)):
        return slot.add_generator()
    if kind is None and not (name or defaults):  # Nothing says that this download would serve.
        raise ApiError(400, f"Name {KINDS[wanted]} as `model`.", param="model")
    if kind and kind.task not in able_tasks(wanted):
        remedy = (
            "This server has none. Add one to its models, as in "
            f"`skipstone serve MODEL {_EXAMPLES[wanted]}`."
        )
        if able := await _defaults(pool, wanted):
            remedy = _name_one_of(able)
        raise wrong_task(slot.name, kind.task, wanted, remedy)
    return slot


def _name_one_of(names: list[str]) -> str:
    if len(names) == 1:
        return f"Name {names[0]!r} as `model`, or leave `model` out."
    return f"Name one of {', '.join(map(repr, names[:_NAMED_MODELS]))} as `model`."


async def _defaults(pool: ModelPool, wanted: ModelTask) -> list[str]:
    """The first model made for the task, or else the first that can do it.

    Vectors from two embedders do not mix. So several that are merely in the cache are all given,
    for the client to choose from, and a choice is kept whatever is downloaded later.
    """
    if wanted == "generate":
        return await _default_generator(pool)
    if wanted in pool.defaults:
        return [pool.defaults[wanted]]
    kinds = {name: await pool.kind(name) or CHAT for name in await pool.listing()}
    for task in able_tasks(wanted):
        if found := [name for name, kind in kinds.items() if kind.task == task]:
            if len(found) > 1 and not pool.was_named(found[0]):
                return found
            return [pool.defaults.setdefault(wanted, found[0])]
    return []


async def _default_generator(pool: ModelPool) -> list[str]:
    if pool.resident:
        return [pool.resident.name]

    async def first_of(names: list[str]) -> list[str]:
        for name in names:
            if (kind := await pool.kind(name) or CHAT) == CHAT or kind.also_generates:
                return [name]
        return []

    # Listing them all reads the disk, and the first usually serves.
    return await first_of([pool.default]) or await first_of([*await pool.listing()])
