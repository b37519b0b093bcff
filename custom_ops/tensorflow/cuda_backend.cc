// Registers the kernels for NVIDIA GPUs, on TensorFlow's stream and allocator.

#define EIGEN_USE_GPU

#include <cstddef>
#include <vector>

#include "kernels/cuda_device.h"
#include "tensorflow/op_kernels.h"
#include "unsupported/Eigen/CXX11/Tensor"

namespace qdq {
namespace {

struct CudaBackend {
  using Device = CudaDevice;
  static constexpr bool kOnHost = false;

  // The scratch tensors are freed when the op returns, which may be before its kernels have run.
  // That is safe: TensorFlow hands such memory out again only to later work on the same stream.
  static Device Open(tf::OpKernelContext* context) {
    auto allocate = [context, scratch = std::vector<tf::Tensor>()](size_t bytes) mutable -> void* {
      tf::Tensor& tensor = scratch.emplace_back();
      const tf::TensorShape shape{static_cast<int64_t>(bytes)};
      return context->allocate_temp(tf::DT_INT8, shape, &tensor).ok() ? tensor.data() : nullptr;
    };
    return Device(context->eigen_device<Eigen::GpuDevice>().stream(), allocate);
  }

  static absl::Status Close(const Device& device) {
    if (device.ok()) return absl::OkStatus();
    if (device.out_of_memory()) return absl::ResourceExhaustedError("Out of GPU scratch memory");
    return absl::InternalError(
        absl::StrCat("keras_qdq could not launch a CUDA kernel: ", device.error(),
                     ". Set KERAS_QDQ_KERNELS=portable to use plain TensorFlow ops instead."));
  }
};

QDQ_REGISTER_ALL(CudaBackend, tf::DEVICE_GPU);

}  // namespace
}  // namespace qdq
