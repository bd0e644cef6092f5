"""The GLSL sources, and the code that compiles them."""
