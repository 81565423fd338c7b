"""Operators on 8-bit codes. Their sums are exact, and they round as the NumPy kernels do."""
