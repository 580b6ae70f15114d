"""Weight formats: packing a checkpoint for the kernels, and keeping the result on disk."""
