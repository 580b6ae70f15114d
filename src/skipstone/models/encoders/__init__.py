"""The architectures of text encoders, each written as its equations."""
