"""The LLVM instructions behind the language. Only a compile imports this package."""
