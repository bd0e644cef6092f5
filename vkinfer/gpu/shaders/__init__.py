"""The compiled shaders, their specialisation, and the caches on disk."""
