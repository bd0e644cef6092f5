"""The version of vkinfer. It lives here so that any layer can read it without importing the whole package."""

__version__ = "0.1.0"
