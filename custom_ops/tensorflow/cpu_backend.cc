// Registers the kernels for the CPU, on TensorFlow's intra-op pool.

#define EIGEN_USE_THREADS

#include <functional>
#include <utility>

#include "kernels/cpu_device.h"
#include "tensorflow/group_kernels.h"
#include "tensorflow/look_up_kernel.h"
#include "tensorflow/matmul_kernel.h"
#include "tensorflow/op_kernels.h"
#include "tensorflow/product_kernels.h"
#include "tensorflow/program_kernel.h"
#include "unsupported/Eigen/CXX11/Tensor"

namespace qdq {
namespace {

struct CpuBackend {
  using Device = CpuDevice;
  static constexpr bool kOnHost = true;

  static Device Open(tf::OpKernelContext* context) {
    const Eigen::ThreadPoolDevice& threads = context->eigen_cpu_device();
    return Device(threads.numThreads(), [pool = threads.getPool()](std::function<void()> closure) {
      pool->Schedule(std::move(closure));
    });
  }

  static absl::Status Close(const Device& device) {
    return device.ok() ? absl::OkStatus() : absl::ResourceExhaustedError("Out of scratch memory");
  }
};

QDQ_REGISTER_ALL(CpuBackend, tf::DEVICE_CPU);

REGISTER_KERNEL_BUILDER(Name("KerasQdqProgram").Device(tf::DEVICE_CPU),
                        Kernel<CpuBackend, ProgramOp>);
REGISTER_KERNEL_BUILDER(Name("KerasQdqPack").Device(tf::DEVICE_CPU), Kernel<CpuBackend, PackOp>);
REGISTER_KERNEL_BUILDER(Name("KerasQdqProduct").Device(tf::DEVICE_CPU),
                        Kernel<CpuBackend, ProductOp>);
REGISTER_KERNEL_BUILDER(Name("KerasQdqMatMul").Device(tf::DEVICE_CPU),
                        Kernel<CpuBackend, MatMulOp>);
REGISTER_KERNEL_BUILDER(Name("KerasQdqLookUp").Device(tf::DEVICE_CPU),
                        Kernel<CpuBackend, LookUpOp>);
REGISTER_KERNEL_BUILDER(Name("KerasQdqQuantizeGroups").Device(tf::DEVICE_CPU),
                        Kernel<CpuBackend, QuantizeGroupsOp>);
REGISTER_KERNEL_BUILDER(Name("KerasQdqQuantizeGroupsGrad").Device(tf::DEVICE_CPU),
                        Kernel<CpuBackend, QuantizeGroupsGradOp>);

class SimdTargetKernel : public tf::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) override {
    context->set_output(0, tf::Tensor(SimdTarget()));
  }
};

REGISTER_KERNEL_BUILDER(Name("KerasQdqSimdTarget").Device(tf::DEVICE_CPU), SimdTargetKernel);

}  // namespace
}  // namespace qdq
