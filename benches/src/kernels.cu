// The benchmarks' own kernels.
// The checked-in PTX is from CUDA 13.0: nvcc -arch=sm_75 -ptx kernels.cu

// Fills `values` with bf16 numbers that lie within `reach` of `middle`, and depend only on the arguments.
extern "C" __global__ void scatter_values(unsigned short* values, size_t count, size_t seed, float middle,
                                          float reach) {
  const size_t index = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= count) return;
  size_t bits = seed + index;
  for (int round = 0; round < 3; round++) bits = (bits ^ bits >> 29) * 0x9e3779b97f4a7c15;
  values[index] = __float_as_uint(middle + reach * short(bits >> 48) / 32768) >> 16;
}

// Each thread does four independent multiply-adds in each round, so it is bound by arithmetic.
extern "C" __global__ void churn(float* out, unsigned rounds) {
  float x[4];
  for (int i = 0; i < 4; i++) x[i] = threadIdx.x + i;
  for (unsigned round = 0; round < rounds; round++)
    for (int i = 0; i < 4; i++) x[i] = fmaf(x[i], x[i], 0.5f);
  const float sum = x[0] + x[1] + x[2] + x[3];
  if (sum < 0 || blockIdx.x + threadIdx.x == 0) *out = sum;
}

constexpr unsigned SIDE = 16, EACH = 4, TILE = SIDE * EACH;

// y = x * weight, where `weight` is [width][width]. A block of SIDE by SIDE threads computes one tile of y.
extern "C" __global__ void tiled_product(float* __restrict__ y, const float* __restrict__ x,
                                         const float* __restrict__ weight, unsigned width) {
  __shared__ float left[SIDE][TILE + 1], right[SIDE][TILE];
  const unsigned row = blockIdx.y * TILE + threadIdx.y, column = blockIdx.x * TILE + threadIdx.x;
  float sums[EACH][EACH] = {};
#pragma unroll 1
  for (unsigned depth = 0; depth < width; depth += SIDE) {
    for (unsigned at = 0; at < TILE; at += SIDE) {
      left[threadIdx.x][threadIdx.y + at] = x[(row + at) * width + depth + threadIdx.x];
      right[threadIdx.y][threadIdx.x + at] = weight[(depth + threadIdx.y) * width + column + at];
    }
    __syncthreads();
#pragma unroll 4
    for (unsigned k = 0; k < SIDE; k++)
      for (unsigned i = 0; i < EACH; i++)
        for (unsigned j = 0; j < EACH; j++)
          sums[i][j] += left[k][threadIdx.y + i * SIDE] * right[k][threadIdx.x + j * SIDE];
    __syncthreads();
  }
  for (unsigned i = 0; i < EACH; i++)
    for (unsigned j = 0; j < EACH; j++) y[(row + i * SIDE) * width + column + j * SIDE] = sums[i][j];
}

// x = tanh(y), with a thread for each value.
extern "C" __global__ void activate(float* __restrict__ x, const float* __restrict__ y) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  x[index] = tanhf(y[index]);
}
