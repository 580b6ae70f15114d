"""From a conversation to a prompt, through the model's own chat template."""
