"""Files on disk: atomic writes, safetensors headers and the cache folder."""
