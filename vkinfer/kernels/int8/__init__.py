"""Matrix multiplication and convolution of 8-bit quantised values."""
