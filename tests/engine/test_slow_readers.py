import asyncio

import pytest

from skipstone.engine.scheduler import SchedulerLimits
from skipstone.errors import EngineError
from skipstone.loaded import LoadedModel
from skipstone.types import Request, SamplingParams
from tests.engine.driver import BYTES, alone, answer
from tests.fake_backend import FakeBackend

PROMPT = list(b"Slack water")
LONG = {"max_tokens": 150, "n": 2, "temperature": 1, "seed": 4}


@pytest.fixture
def model():
    model = LoadedModel("fake", FakeBackend(), BYTES, limits=SchedulerLimits(max_running=1))
    yield model
    model.close()


def submit(model, backlog=None, **fields):
    request = Request(id="", prompt=PROMPT, params=SamplingParams(**fields))
    return model.submit(request, backlog=backlog)


def test_an_unread_request_gives_up_its_slot_and_later_goes_on_unchanged(model):
    unread = submit(model, backlog=10, **LONG)
    submit(model, max_tokens=3).result()  # With one slot, it runs only once the other has left.
    stats = model.stats()
    assert (stats.generation_tokens, stats.pages_used, stats.running) == (10 + 3, 0, 0)
    assert answer(unread.result()) == alone(PROMPT, **LONG)


@pytest.mark.parametrize("backlog", [1, 2, 3])
def test_no_pause_outlasts_the_reading_of_its_backlog(model, backlog):
    done = asyncio.run(submit(model, backlog, **LONG).aresult())
    assert answer(done) == alone(PROMPT, **LONG)


def test_closing_the_model_fails_a_paused_request(model):
    unread = submit(model, backlog=4, **LONG)
    submit(model, max_tokens=1).result()
    model.close()
    with pytest.raises(EngineError, match="closed"):
        unread.result()
