"""Text from a language model's folder."""
