// See cuda_fp16.h, which defines both types.

#include "cuda_fp16.h"
