"""The step loop: it turns requests into passes of a back end, and logits into events."""
