// The loops are free of branches, so that the compiler vectorizes them for any instruction set.
#include "weights/quantize.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <vector>

namespace piton {
namespace {

constexpr int32_t kMagnitude = 0x7fffffff, kInfinity = 0x7f800000;
constexpr float kFp8Max = 448;

constexpr int32_t bits_of(float x) { return std::bit_cast<int32_t>(x); }
constexpr float float_of(int32_t bits) { return std::bit_cast<float>(bits); }
int32_t select(bool is_first, int32_t a, int32_t b) { return b ^ ((a ^ b) & -is_first); }

float widened(float x) { return x; }
float widened(BFloat16 x) { return float_of(static_cast<uint16_t>(x) << 16); }

float widened(Float16 x) {
  const int32_t half = static_cast<uint16_t>(x), magnitude = half & 0x7fff;
  const int32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224 : 112) << 23);
  const int32_t bits = select(magnitude < 0x400, bits_of(magnitude * 0x1p-24f), normal);
  return float_of(bits | (half & 0x8000) << 16);
}

float rounded_to_bfloat16(float x) {
  const uint32_t bits = bits_of(x);
  return std::isnan(x) ? x : float_of((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
uint8_t to_int8(float x) {
  constexpr float kShift = 0x1.8p23f;
  return std::clamp(bits_of(x + kShift), bits_of(kShift - 128), bits_of(kShift + 127));
}

// Rounds to the nearest even value, and saturates. Adding 2^14 leaves a subnormal in the low bits.
uint8_t to_e4m3(float x) {
  const int32_t magnitude = bits_of(x) & kMagnitude, bits = std::min(magnitude, bits_of(kFp8Max));
  const int32_t subnormal = bits_of(float_of(bits) + 0x1p14f) - bits_of(0x1p14f);
  const int32_t normal = (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  const int32_t code = select(bits < bits_of(0x1p-6f), subnormal, normal);
  return select(magnitude > kInfinity, 0x7f, code) | (bits_of(x) >> 24 & 0x80);
}

// Returns the largest magnitude, or NaN if there is one.
float peak_of(const float* x, int64_t count) {
  int32_t peak = 0;
  for (int64_t i = 0; i < count; ++i) peak = std::max(peak, bits_of(x[i]) & kMagnitude);
  return float_of(peak);
}

template <uint8_t kEncode(float)>
void encode(const float* x, int64_t count, float scale, uint8_t* __restrict out) {
  const float divisor = scale != 0 ? scale : 1;
  for (int64_t i = 0; i < count; ++i) out[i] = kEncode(x[i] / divisor);
}

// kernels/hadamard.h does the same with one instruction set's vectors.
template <int kSize>
void rotate_blocks(float* row, int64_t k) {
  std::array<float, kSize> factors, block;
  for (unsigned i = 0; i < kSize; ++i) {
    factors[i] = (std::popcount(i & i >> 1) % 2 ? -1 : 1) / std::sqrt(double{kSize});
  }
  for (int64_t at = 0; at < k; at += kSize) {
    float* x = row + std::min(at, k - kSize);
    for (int i = 0; i < kSize; ++i) x[i] *= factors[i];
    // Each level pairs neighbors, and moves the next level's pairs side by side.
    for (int level = 1; level < kSize; level *= 2) {
      std::copy_n(x, kSize, block.begin());
      for (int i = 0; i < kSize / 2; ++i) {
        x[i] = block[2 * i] + block[2 * i + 1];
        x[i + kSize / 2] = block[2 * i] - block[2 * i + 1];
      }
    }
  }
}

void rotate(float* row, int64_t k) {
  if (k >= 128) return rotate_blocks<128>(row, k);
  if (k >= 64) return rotate_blocks<64>(row, k);
  if (k >= 32) return rotate_blocks<32>(row, k);
}

// Calls body(index, a copy in float32) for each of a weight's `n` rows.
template <class Body>
void for_each_row(ThreadPool& pool, const PitonTensor& weight, int64_t n, const Body& body) {
  const int64_t k = weight.width;
  std::vector<float> scratch(pool.threads() * padded(k));
  pool.run(n, [&](int64_t index, int thread) {
    float* row = scratch.data() + thread * padded(k);
    with_dtype(weight.dtype, [&]<class T>() {
      const T* stored = static_cast<const T*>(weight.data) + index * weight.row_stride;
      std::transform(stored, stored + k, row, [](T x) { return widened(x); });
    });
    body(index, row);
  });
}

}  // namespace

void quantize_int8(ThreadPool& pool, const PitonTensor& weight, int64_t n, const float* moments,
                   uint8_t* qweight, float* scales) {
  const int64_t k = weight.width;
  for_each_row(pool, weight, n, [=](int64_t index, float* row) {
    for (int64_t i = 0; moments && i < k; ++i) row[i] = (row[i] - moments[i]) / moments[k + i];
    rotate(row, k);
    float* scale = scales + index * ceil_div(k, kInt8Group);
    for (int64_t at = 0; at < k; at += kInt8Group, ++scale) {
      const int64_t count = std::min(kInt8Group, k - at);
      *scale = rounded_to_bfloat16(peak_of(row + at, count) / 127);
      encode<to_int8>(row + at, count, *scale, qweight + index * k + at);
    }
  });
}

void quantize_fp8(ThreadPool& pool, const PitonTensor& weight, int64_t n, uint8_t* qweight,
                  float* scales) {
  const int64_t k = weight.width;
  for_each_row(pool, weight, n, [=](int64_t index, float* row) {
    scales[index] = peak_of(row, k) / kFp8Max;
    encode<to_e4m3>(row, k, scales[index], qweight + index * k);
  });
}

}  // namespace piton
