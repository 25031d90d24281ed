// Operator launches. The wheel describes each tensor of a call and then launches it, on one thread.
#include <algorithm>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "trace.h"

namespace null_cann {
namespace {

constexpr int kNz = 29, kInt8 = 2;
constexpr Handle kOpaque = 1;

struct Tensor {
  std::vector<int64_t> shape;
  int dtype;
};

// The tensors of the next launch, as the log shows them.
std::string& operands() {
  static thread_local auto* text = new std::string;
  return *text;
}

std::string name_of(int dtype) {
  static const auto* names = new std::map<int, std::string>{
      {0, "float32"}, {1, "float16"},  {2, "int8"},  {3, "int32"},     {4, "uint8"}, {6, "int16"},
      {9, "int64"},   {11, "float64"}, {12, "bool"}, {27, "bfloat16"}, {29, "int4"}};
  return names->count(dtype) ? names->at(dtype) : "type" + std::to_string(dtype);
}

bool is_contiguous(const std::vector<int64_t>& shape, const int64_t* strides) {
  int64_t expected = 1;
  for (size_t i = shape.size(); i--; expected *= shape[i]) {
    if (shape[i] > 1 && strides[i] != expected) return false;
  }
  return true;
}

int64_t num_tiles(int64_t size, int64_t tile) { return (size + tile - 1) / tile; }

}  // namespace

extern "C" {

long null_cann_launch(const char* name) {
  record("kernel", name, std::exchange(operands(), ""));
  return 0;
}

Tensor* aclCreateTensor(const int64_t* shape, uint64_t rank, int dtype, const int64_t* strides,
                        int64_t, int format) {
  auto* tensor = new Tensor{{shape, shape + rank}, dtype};
  if (!is_logging()) return tensor;
  std::string sizes;
  for (int64_t size : tensor->shape) sizes += (sizes.empty() ? "" : "x") + std::to_string(size);
  const char* layout = format == kNz                           ? "nz"
                       : is_contiguous(tensor->shape, strides) ? ""
                                                               : "strided";
  // The wheel describes a call's last tensor first.
  operands().insert(0, name_of(dtype) + ":" + sizes + ":" + layout + " ");
  return tensor;
}

int aclDestroyTensor(Tensor* tensor) {
  delete tensor;
  return 0;
}

// NZ stores [..., M, N] as [..., N / width, M / 16, 16, width], in whole tiles.
int aclnnNpuFormatCastCalculateSizeAndFormat(const Tensor* tensor, int format, int, int64_t** shape,
                                             uint64_t* rank, int* result_format) {
  operands().clear();
  std::vector<int64_t> stored = tensor->shape;
  if (format == kNz) {
    const int64_t m = stored.end()[-2], n = stored.back(), width = tensor->dtype == kInt8 ? 32 : 16;
    stored.resize(stored.size() - 2);
    stored.insert(stored.end(), {num_tiles(n, width), num_tiles(m, 16), 16, width});
  }
  *shape = new int64_t[stored.size()];
  std::copy(stored.begin(), stored.end(), *shape);
  *rank = stored.size(), *result_format = format;
  return 0;
}

// The older way to launch, which compiles a kernel at run time.
int aclopCompileAndExecute(const char* name) {
  record("kernel", std::string("aclop") + name);
  return 0;
}

int aclopCompileAndExecuteV2(const char* name) { return aclopCompileAndExecute(name); }

size_t aclGetCompileoptSize() { return sizeof("disable"); }

int aclGetCompileopt(int, char* value) {
  std::strcpy(value, "disable");
  return 0;
}

// The wheel takes a null pointer from one of these for a failure.
Handle aclCreateScalar() { return kOpaque; }
Handle aclCreateScalarList() { return kOpaque; }
Handle aclCreateTensorList() { return kOpaque; }
Handle aclCreateIntArray() { return kOpaque; }
Handle aclCreateFloatArray() { return kOpaque; }
Handle aclCreateBoolArray() { return kOpaque; }
Handle aclCreateTensorDesc() { return kOpaque; }
Handle aclCreateDataBuffer() { return kOpaque; }
Handle aclopCreateAttr() { return kOpaque; }

}  // extern "C"
}  // namespace null_cann
