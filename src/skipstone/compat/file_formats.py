"""vLLM's arguments that choose among a repository's files, with the values that Skipstone takes.

None has an effect. Mistral's model cards set all three to "mistral", and its repositories hold the
same model in the Hugging Face layout too.
"""

FILE_FORMATS = {
    "tokenizer_mode": ("auto", "hf", "mistral"),
    "config_format": ("auto", "hf", "mistral"),
    "load_format": ("auto", "safetensors", "gguf", "mistral"),
}
