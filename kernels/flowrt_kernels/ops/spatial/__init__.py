"""Operators on sequences, images and volumes: convolution, pooling and resampling."""
