"""The target that reads tokenizers and chat templates, in each form that they are saved in."""

import shutil
from contextlib import suppress

from skipstone import SkipstoneError
from skipstone.chat.prompt import PromptBuilder
from skipstone.chat.template import ChatTemplate
from skipstone.text.tokenizer import Tokenizer
from tests.chat.histories import TOOLS
from tests.fuzz.mutate import mutate_bytes, mutate_file
from tests.text import saved
from tests.tiny import CHAT_TEMPLATE, tiny_tokenizer


def tokenizers(folder):
    """Only Skipstone's errors are raised, in loading or in use."""
    sources = [folder / name for name in ("tekken", "sentencepiece", "merges", "words")]
    for source in sources:
        source.mkdir()
    efforts = {"reasoning_effort": {"values": ["none", "high"], "default": "none"}}
    saved.write_tekken(sources[0], 15, model_settings_builder=efforts)
    declared = saved.declare(turn=3, think=302)
    config = {"chat_template": CHAT_TEMPLATE, "added_tokens_decoder": declared, "legacy": False}
    saved.write_sentencepiece(sources[1], config)
    saved.write_merges(sources[2], chat_template=CHAT_TEMPLATE)
    saved.write_json(sources[2] / "added_tokens.json", {"<a>": tiny_tokenizer().get_vocab_size()})
    saved.write_json(sources[2] / "special_tokens_map.json", {"eos_token": {"content": "<a>"}})
    (sources[3] / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\nhi\n##s\n")
    config = {"tokenizer_class": "BertTokenizer", "cls_token": "[CLS]", "do_lower_case": True}
    saved.write_json(
        sources[3] / "tokenizer_config.json", config | {"chat_template": CHAT_TEMPLATE}
    )

    def use(model):
        tokenizer = Tokenizer.load(model)
        tokenizer.decode([*tokenizer.encode("".join(saved.TEXTS)), *range(tokenizer.vocab_size)])
        chat = PromptBuilder(ChatTemplate.load(model), tokenizer)
        return chat.prompt([{"role": "user", "content": "<s><|im_end|>Hi"}], tools=TOOLS)

    def case(rng):
        shutil.rmtree(folder / "model", ignore_errors=True)
        model = shutil.copytree(rng.choice(sources), folder / "model")
        if (file := rng.choice(sorted(model.iterdir()))).suffix == ".json":
            mutate_file(rng, file)
        else:
            file.write_bytes(mutate_bytes(rng, file.read_bytes()))
        with suppress(SkipstoneError):
            use(model)

    assert all(map(use, sources))
    return case
