import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import processors

from skipstone.bench.harness.results import BenchError
from skipstone.bench.quality.scoring import EvalText, read_windows, score_logits, score_program
from skipstone.errors import SkipstoneError
from skipstone.text.tokenizer import Tokenizer
from tests.tiny import tiny_tokenizer

PEER = [sys.executable, str(Path(__file__).with_name("mock_perplexity.py"))]
VOCAB = 51  # Odd, so the stored rows are padded.


def bigram_model(seed, noise=0.0):
    table = np.random.default_rng(0).normal(0, 5, (VOCAB, VOCAB))
    table += np.random.default_rng(seed).normal(0, noise, table.shape)
    return lambda tokens, rows: table[tokens[-rows:]].astype(np.float32)


@pytest.fixture
def text(tmp_path):
    windows = np.random.default_rng(1).integers(VOCAB, size=(3, 80), dtype=np.int32)
    text = EvalText("sample", windows, tmp_path / "logits")
    text.record_reference(bigram_model(0))
    return text


def test_divergence_and_agreement_match_torch(text):
    import torch

    tokens = text.windows[:, 40:79].ravel().tolist()
    p, q = (torch.tensor(model(tokens, 117)) for model in (bigram_model(0), bigram_model(1, 0.5)))
    expected = torch.distributions.kl_divergence(
        torch.distributions.Categorical(logits=p), torch.distributions.Categorical(logits=q)
    )
    result = score_logits(text, bigram_model(1, 0.5))
    assert result["positions"] == 117
    assert result["kl"] == pytest.approx(expected.mean().item(), rel=1e-4)
    assert result["clipped_kl"] == pytest.approx(result["kl"], abs=1e-4)
    assert result["top1_agreement"] == (p.argmax(1) == q.argmax(1)).sum().item() / 117 < 1


def test_a_peer_and_skipstone_give_one_model_the_same_score(text):
    ours = score_logits(text, lambda _, rows: np.zeros((rows, VOCAB), np.float32))
    theirs = score_program(text, PEER)
    assert theirs["clipped_kl"] == pytest.approx(ours["clipped_kl"], abs=2e-6)
    assert (theirs["positions"], theirs["top1_agreement"]) == (117, 0.125)


def test_a_peer_that_scores_other_positions_is_caught(text):
    with pytest.raises(BenchError, match="scored other positions"):
        score_program(text, [*PEER, "--shift", "1"])


def test_a_reference_that_was_cut_short_is_refused(text):
    text.file.write_bytes(text.file.read_bytes()[:-100])
    with pytest.raises(BenchError, match="is damaged"):
        score_logits(text, bigram_model(1))


def test_a_peer_that_fails_is_quoted(text):
    with pytest.raises(BenchError, match=r"(?s)no KL divergence .* unrecognized arguments: --bad"):
        score_program(text, [*PEER, "--bad"])


def text_read(file, tokens):
    """The text that `read_windows` gives its tokenizer."""
    seen = []
    tokenizer = SimpleNamespace(prefix_ids=[], encode=lambda text, **_: seen.append(text) or [0])
    read_windows(file, tokenizer, tokens, 1)
    return seen[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a").write_text("\nGrüße\n\n  🦊\n", encoding=encoding, newline=newline)
    assert text_read(tmp_path / "a", 64) == "Grüße\n\n  🦊"


def test_a_long_text_may_be_cut_inside_a_character(tmp_path):
    (tmp_path / "a").write_bytes(("a" * 250 + "🦊🦊").encode())
    assert text_read(tmp_path / "a", 1) == "a" * 250 + "🦊"  # One token allows 256 bytes.


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\nGrüße".encode("cp1252"), "line 2"),
        ("ab".encode("utf-16-le"), "zero bytes"),
        (b"short", "fewer than one window"),
        (None, "Cannot read"),
    ],
)
def test_an_unusable_text_is_explained(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a").write_bytes(content)
    with pytest.raises(SkipstoneError, match=message):
        read_windows(tmp_path / "a", Tokenizer(tiny_tokenizer()), 64, 32)


def test_every_window_starts_with_bos_if_the_model_takes_one(tmp_path):
    (tmp_path / "a").write_text("0123456789")
    core = tiny_tokenizer()
    plain = Tokenizer(core)
    assert [plain.decode(w.tolist()) for w in read_windows(tmp_path / "a", plain, 99, 4)] == [
        "0123",
        "4567",
    ]
    core.post_processor = processors.TemplateProcessing(
        "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    windows = read_windows(tmp_path / "a", Tokenizer(core), 8, 4)
    assert [plain.decode(w.tolist()) for w in windows] == ["<|im_start|>012", "<|im_start|>345"]
