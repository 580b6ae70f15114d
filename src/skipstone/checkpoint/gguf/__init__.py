"""GGUF files, as llama.cpp and Ollama write them.

`folder.gguf_folder` makes the derived folder that stands for a file, and `source.GgufSource` reads
the tensors of such a folder. The `gguf` package is imported only when a header is read.
"""
