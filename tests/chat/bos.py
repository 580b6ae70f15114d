from tokenizers import Tokenizer, processors


def add_bos(folder):
    """Make the tokenizer in `folder` start every text with id 1, as its chat template does."""
    path = str(folder / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    tokenizer.save(path)
    return folder
