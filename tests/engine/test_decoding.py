"""The step loop runs a `Decoding` that it has never heard of."""

from skipstone.engine import core
from skipstone.engine.decoding import make_decoding
from skipstone.engine.decoding.base import ChoiceState, Decoding
from tests.engine.driver import Driver, alone, answer

PROMPT = list(b"The harbour wall")


class Argmax(Decoding):
    """Greedy decoding from the raw logits, without the sampler."""

    def _make_choices(self):
        return [ChoiceState(self, 0)]

    def accepts_draft(self, choice, span):
        return False

    def request_rows(self, choice, num_rows, first_row):
        return (0,), []

    def commit(self, choice, output, now):
        self._engine.scheduler.advance(choice, len(choice.tokens))
        self._send(choice, choice.append_token(int(output.logits[output.first_row].argmax()), None))


def test_a_new_decoding_is_chunked_batched_and_counted_like_the_others(monkeypatch):
    def choose(request, engine):
        return (Argmax if request.id == "1" else make_decoding)(request, engine)

    kinds = [{"logprobs": 1}, {}, {"beam_width": 2}, {"n": 2}]
    expected = [alone(PROMPT, max_tokens=9, **kind) for kind in kinds]
    monkeypatch.setattr(core, "make_decoding", choose)
    driver = Driver(drafter=lambda tokens: tokens[-2:], max_rows=5)
    ids = [driver.add(PROMPT, max_tokens=9, **kind) for kind in kinds]
    driver.finish()
    assert [answer(driver.result(each)) for each in ids] == expected
    assert [bool(driver.result(each).usage.draft_tokens) for each in ids] == [
        True,
        False,
        False,
        True,
    ]
