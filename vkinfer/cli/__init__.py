"""The `vkinfer` command: one module for each subcommand, listed in main.py."""
