// ATB, the library behind the 310P's attention. The wheel calls its objects through their virtual
// tables, so these classes have as many virtual functions as ATB's, in the same order.
#include "trace.h"

namespace atb {

struct Context {
  virtual ~Context() = default;
  virtual int set_stream() { return 0; }
};

class Operation {
 public:
  explicit Operation(const char* name) : name_(name) {}
  virtual ~Operation() = default;
  virtual void name() {}
  virtual void infer_shape() {}
  virtual void num_inputs() {}
  virtual void num_outputs() {}

  virtual int setup(const void*, uint64_t& workspace_bytes) {
    workspace_bytes = 0;
    return 0;
  }

  virtual int execute() {
    null_cann::record("kernel", name_);
    return 0;
  }

 private:
  const char* name_;
};

namespace infer {
struct PagedAttentionParam;
struct ReshapeAndCacheParam;
}  // namespace infer

int CreateContext(Context** context) {
  *context = new Context;
  return 0;
}

template <typename Param>
int CreateOperation(const Param&, Operation** operation);

template <>
int CreateOperation(const infer::PagedAttentionParam&, Operation** operation) {
  *operation = new Operation("atbPagedAttention");
  return 0;
}

template <>
int CreateOperation(const infer::ReshapeAndCacheParam&, Operation** operation) {
  *operation = new Operation("atbReshapeAndCache");
  return 0;
}

}  // namespace atb
