"""Block-quantised weights for any front end: bit packing, the formats of GGUF files, and matmuls and gathers on blocks.

A block is a run of consecutive weights that are stored in a few bits each and share a scale.
"""
