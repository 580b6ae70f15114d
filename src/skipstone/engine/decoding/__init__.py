"""The ways of choosing tokens. Each implements `Decoding`, which is all that the step loop sees."""

from typing import Any

from skipstone.engine.decoding.base import Decoding, EngineContext
from skipstone.engine.decoding.beam import BeamSearch
from skipstone.engine.decoding.guided import GuidedDecoding
from skipstone.engine.decoding.sampling import Sampling
from skipstone.engine.request import RequestState


def make_decoding(request: RequestState, engine: EngineContext) -> Decoding[Any]:
    params, thinking = request.params, request.markers.thinking
    if params.beam_width:
        return BeamSearch(request, engine)
    budgeted = thinking is not None and thinking.budget is not None
    guided = request.grammar or budgeted or params.steps or params.trace is not None
    return (GuidedDecoding if guided and params.max_tokens else Sampling)(request, engine)
