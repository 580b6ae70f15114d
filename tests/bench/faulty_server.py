"""`skipstone serve` with the faults that $FAULTS names, for the soak to find."""

import os
import sys
from dataclasses import replace
from itertools import count

from skipstone.cache.pages import PagedStore
from skipstone.cli import main
from skipstone.engine.core import Engine
from skipstone.protocols.openai.responses.body import ResponsesBody
from skipstone.server.state import Quota


def around(owner, name):
    def patch(wrapper):
        usual = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: wrapper(usual, *args, **options))

    return patch


def wrong_reply():
    """Only in company, as a batching fault would be."""

    @around(Engine, "add")
    def _(add, engine, request, *rest):
        seed = request.params.seed + bool(engine.request_ids)
        add(engine, replace(request, params=replace(request.params, seed=seed)), *rest)


def server_error():
    around(ResponsesBody, "to_request")(lambda *_: 1 / 0)


def leaked_page():
    calls = count()

    @around(PagedStore, "free")
    def _(free, store, state):
        free(store, state)
        if next(calls) == 0:
            store.reserve(store.create()[0], 1)


def leaked_memory():
    kept = []

    @around(Engine, "add")
    def _(add, *args):
        if len(kept) < 500:
            kept.append(b"x" * 2**20)
        add(*args)


def no_refusal():
    around(Quota, "acquire")(lambda *_: None)


def lost_seat():
    calls = count()

    @around(Quota, "release")
    def _(give, quota, amount):
        if amount != 1 or next(calls):
            give(quota, amount)


def crash():
    around(Engine, "add")(lambda *_: os._exit(1))


if "--no-enable-prefix-caching" not in sys.argv:  # The reference stays sound.
    for fault in os.environ["FAULTS"].split():
        globals()[fault]()
sys.exit(main())
