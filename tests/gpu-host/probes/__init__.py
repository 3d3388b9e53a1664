"""Small experiments that ask a host what NVIDIA's and the kernel's documents leave open."""
