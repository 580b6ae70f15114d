"""The KV cache's bookkeeping: pages, the prefix cache and recurrent states."""
