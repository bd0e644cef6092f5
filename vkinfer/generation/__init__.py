"""Generates text with a language model that is loaded from its folder."""
