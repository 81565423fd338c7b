"""Which operators have vector kernels, by family. `registry` imports each family when needed."""
