"""The operators, one module for each family. The registry imports every module here."""
