"""Native kernels, written with explicit LLVM vectors and shared between programs."""
