#include "attention_ampere.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "attention_hopper.cuh"
#endif
#include "attribution.cuh"
#include "rowwise.cuh"
#include "steering.cuh"
