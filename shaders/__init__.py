"""GLSL sources, their table of variants, and the code that compiles them."""
