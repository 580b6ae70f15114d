import numpy as np
import pytest

from skipstone import LLM, ConfigError
from skipstone.loaded import load_model

TEXT = "The harbour master counted the boats at dawn, and again at dusk, but never twice alike. "


def test_it_takes_half_the_memory_and_stays_close(smol_135m):
    scores, sizes = {}, {}
    for dtype in ("auto", "int8"):
        with LLM(smol_135m, kv_cache_dtype=dtype, kv_cache_tokens=256, progress=False) as llm:
            result = llm.generate(TEXT * 3, max_tokens=1, prompt_logprobs=0)
            scores[dtype] = np.array([entry.logprob for entry in result.prompt_logprobs[1:]])
            sizes[dtype] = llm._model.info.kv_bytes_per_token
    # 30 layers of 3 heads, each with a key, a value and their two scales.
    assert sizes == {"auto": 90 * (2 * 128 + 8), "int8": 90 * (2 * 64 + 8)}
    assert 0 < np.abs(scores["int8"] - scores["auto"]).mean() < 0.06


@pytest.mark.parametrize(
    "options", [{"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "int8", "backend": "torch"}]
)
def test_what_it_cannot_be_is_refused(options):
    with pytest.raises(ConfigError, match="kv_cache_dtype"):
        load_model("any", **options)
