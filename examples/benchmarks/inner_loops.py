"""Count what the inner loops of the products are made of, for any family of processors.

    FLOWRT_PROCESSOR=neon-dotprod python examples/benchmarks/inner_loops.py

The code is compiled but not run, so this works on any machine. A kernel has a loop for each height
of tile, and the densest of the large ones is shown. A spill is a vector moved to or from the stack.
"""

import re

from flowrt_kernels.simd.compiler import codegen, host
from flowrt_kernels.simd.kernels.convolution import direct
from flowrt_kernels.simd.kernels.products import block_integer_gemm, gemm, integer_gemm

FLOAT = r"\t(fmla|vfmadd\w+|mulps)\t"
INTEGER = r"\t(u?sdot|sm(ul|la)l2?|vpdp\w+|v?pmadd\w+)\t"
SPILL = r"(16|32|64)-byte (Folded )?(Spill|Reload)"
KERNELS = {
    "float32 product": (gemm._gemm, FLOAT),
    "float32 convolution": (direct._direct, FLOAT),
    "int8 product": (integer_gemm._multiply, INTEGER),
    "4-bit product": (block_integer_gemm._multiply, INTEGER),
}


def count_blocks(assembly: str, product: str) -> list[tuple[int, int, int]]:
    """The instructions, products and spills between each label and the next."""
    return [
        tuple(len(re.findall(pattern, block)) for pattern in (r"\n\t[a-z]", product, SPILL))
        for block in re.split(r"\n\.?LBB|\n(?:#|//) %bb", assembly)
    ]


def main() -> None:
    machine = host.target_machine()
    machine.set_asm_verbosity(True)  # LLVM then marks the spills.
    print(f"{host.FAMILY:22}instructions  products  spills")
    for name, (kernel, product) in KERNELS.items():
        assembly = machine.emit_assembly(codegen.optimized(kernel.function, kernel.direct))
        blocks = count_blocks(assembly, product)
        most = max(products for _, products, _ in blocks)
        large = [block for block in blocks if 2 * block[1] >= most]
        size, products, spills = max(large, key=lambda b: (round(b[1] / b[0], 2), b[1]))
        print(f"{name:22}{size:12}{products:10}{spills:8}")


if __name__ == "__main__":
    main()
