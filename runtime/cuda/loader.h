/* Finds and loads CUDA. */
#ifndef RUNTIME_CUDA_LOADER_H
#define RUNTIME_CUDA_LOADER_H

#include "runtime/cuda/abi.h"
#include "runtime/cuda/embed.h"

/* Loads and initializes CUDA, but makes no context. Fails in a child that was forked after that. */
vecenv_status cuda_load(const char *runtimes, const cuda_functions **cuda);

/* NULL before cuda_load has succeeded, and in a forked child. */
const cuda_functions *cuda_if_ours(void);

#endif
