"""The linear layers of a Hugging Face checkpoint, from its config."""
