// x = x * scale + shift with one rounding, as a GPU computes it. NumPy has no fused multiply-add.
#include <math.h>
#include <stddef.h>

void fma_float32(float *x, size_t count, double scale, double shift) {
  for (size_t i = 0; i < count; i++) x[i] = fmaf(x[i], scale, shift);
}

void fma_float64(double *x, size_t count, double scale, double shift) {
  for (size_t i = 0; i < count; i++) x[i] = fma(x[i], scale, shift);
}
