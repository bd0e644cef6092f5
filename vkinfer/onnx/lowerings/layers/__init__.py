"""Convolution, pooling, normalisation and recurrent layers."""
