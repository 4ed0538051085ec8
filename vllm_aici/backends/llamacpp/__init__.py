"""llama.cpp, through the low-level calls of llama-cpp-python. It needs no vLLM and no PyTorch."""
