"""Images in a conversation: finding them in messages, and writing their tokens in the prompt."""
