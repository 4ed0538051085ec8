# llama-cpp-python forces llama.cpp's `common` library on and never loads it. It would take
# longer to compile than all the rest. A plain variable hides the cached one.
set(LLAMA_BUILD_COMMON OFF)
