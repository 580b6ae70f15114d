"""The step loop, which turns requests into passes of a back end, and logits into events."""
