"""Small families: Fourier transforms, random numbers, optimizers and withdrawn operators."""
