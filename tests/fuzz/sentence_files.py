"""A target that damages an embedder's or a reranker's sentence-transformers files."""

from skipstone import LLM, ConfigError, ModelError, RequestError
from tests.fuzz.folders import SMALL, damaged
from tests.tiny import write_tiny_model
from tests.tiny_pooling import NORMALIZE, PROMPTS, WIDTH, dense, write_embedder, write_modules

PATTERNS = ["modules.json", "*sentence*.json", "[1-9]_*/*", "tokenizer_config.json"]


def sentence_modules(folder):
    pooling = "Pooling", {"pooling_mode": ["cls", "mean"], "include_prompt": False}
    stages = pooling, dense(2 * WIDTH, 8, use_residual=True), ("LayerNorm", {"dimension": 8})
    settings = PROMPTS | {"default_prompt_name": "query", "truncate_dim": 6}
    own = {"max_seq_length": 40, "do_lower_case": True}
    embedder = write_embedder(folder / "e", *stages, NORMALIZE, model=settings, transformer=own)

    template = (
        "{% for m in messages if m.role in ('query', 'document') %}{{ m.content }}.{% endfor %}"
    )
    write_tiny_model(folder / "r", **SMALL).joinpath("chat_template.jinja").write_text(template)
    reranker = write_modules(
        folder / "r",
        ("LogitScore", {"true_token_id": 5, "false_token_id": 6}),
        model={"model_type": "CrossEncoder", "activation_fn": "torch.nn.Sigmoid"},
        transformer={
            "modality_config": {"message": {"format": "flat"}},
            "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
        },
    )

    def answers(model):
        try:
            with LLM(model, threads=1, quantization="none", progress=False) as llm:
                return llm.score("the cat", ["a", "dog " * 50], truncate=True).shape == (2,)
        except (ModelError, ConfigError, RequestError):
            return False

    assert all(map(answers, (embedder, reranker)))
    return lambda rng: answers(
        damaged(rng, rng.choice([embedder, reranker]), folder / "model", PATTERNS)
    )
