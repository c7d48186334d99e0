#include "handlers/call.h"

#include <functional>
#include <limits>
#include <numeric>

namespace jaxdecode {
namespace {

int64_t Product(ffi::Span<const int64_t> dims, size_t first, size_t last) {
  return std::accumulate(dims.begin() + first, dims.begin() + last, int64_t{1},
                         std::multiplies<>());
}

template <typename T>
T Unwrap(ffi::ErrorOr<T> value) {
  if (value.has_error()) throw std::invalid_argument(value.error().message());
  return *value;
}

std::string Explain(cudaError_t status) {
  std::string message = cudaGetErrorString(status);
  switch (status) {
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return message +
             ". This build has no code for this card. The kernels need compute capability 8.0 or "
             "later: rebuild with CUDAARCHS set to the card's, or pass implementation=\"xla\".";
    case cudaErrorInsufficientDriver:
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorCallRequiresNewerDriver:
      return message + ". The kernels were built with CUDA " +
             std::to_string(CUDART_VERSION / 1000) +
             ": update the NVIDIA driver, rebuild with an nvcc that it supports, or pass "
             "implementation=\"xla\".";
    default:
      return message;
  }
}

}  // namespace

Buffer::Buffer(ffi::AnyBuffer buffer, size_t batch_ndim, RowMap map)
    : present_(true),
      data_(buffer.untyped_data()),
      dtype_(buffer.element_type()),
      core_(buffer.dimensions().last(buffer.dimensions().size() - batch_ndim)),
      map_(map) {}

int64_t Buffer::core_size() const { return Product(core_, 0, core_.size()); }

FloatType Buffer::float_type() const {
  switch (dtype_) {
    case ffi::DataType::F32:
      return FloatType::kF32;
    case ffi::DataType::BF16:
      return FloatType::kBF16;
    case ffi::DataType::F16:
      return FloatType::kF16;
    default:
      throw std::invalid_argument("expected float32, bfloat16 or float16");
  }
}

Call::Call(cudaStream_t stream, ffi::RemainingArgs args, ffi::RemainingRets rets,
           ffi::Dictionary attrs)
    : stream_(stream), args_(args), rets_(rets), attrs_(attrs) {
  row_shape_ = Unwrap(rets_.get<ffi::AnyBuffer>(0))->dimensions().first(attribute("batch_ndim"));
  rows_ = Product(row_shape_, 0, row_shape_.size());
  if (rows_ > std::numeric_limits<int32_t>::max()) {
    throw std::invalid_argument("more than 2^31 - 1 rows");
  }
}

Buffer Call::operand(std::string_view name) const {
  if (!attrs_.contains(name)) return {};
  // Its position among the operands, and the run of row axes along which it varies.
  const auto where = Unwrap(attrs_.get<ffi::Span<const int64_t>>(name));
  const auto buffer = Unwrap(args_.get<ffi::AnyBuffer>(where[0]));
  const size_t first = where[1], last = where[2], ndim = row_shape_.size();
  return {buffer, ndim,
          RowMap{static_cast<uint32_t>(Product(row_shape_, last, ndim)),
                 static_cast<uint32_t>(Product(row_shape_, first, last)),
                 static_cast<uint32_t>(Product(buffer.dimensions(), last, ndim))}};
}

Buffer Call::result(size_t index) const {
  return {*Unwrap(rets_.get<ffi::AnyBuffer>(index)), row_shape_.size(),
          RowMap{1, static_cast<uint32_t>(rows_), 1}};
}

int64_t Call::attribute(std::string_view name) const { return Unwrap(attrs_.get<int64_t>(name)); }

ffi::Error Run(Handler handler, cudaStream_t stream, ffi::RemainingArgs args,
               ffi::RemainingRets rets, ffi::Dictionary attrs) {
  try {
    const Call call(stream, args, rets, attrs);
    const cudaError_t status = call.rows() == 0 ? cudaSuccess : handler(call);
    if (status == cudaSuccess) return ffi::Error::Success();
    return ffi::Error::Internal("jaxdecode: " + Explain(status));
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("jaxdecode: ") + error.what());
  }
}

}  // namespace jaxdecode
