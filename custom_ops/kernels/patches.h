// Turns a convolution into a matrix product (im2col). Each row holds the values under one window.

#ifndef KERAS_QDQ_KERNELS_PATCHES_H_
#define KERAS_QDQ_KERNELS_PATCHES_H_

#include <algorithm>
#include <array>
#include <cstdint>

namespace qdq {

struct WindowAxis {
  int64_t size = 1, window = 1, stride = 1, dilation = 1, padding_before = 0, positions = 1;

  // Returns where a tap of the window lies in the input. The result may be in the padding.
  int64_t At(int64_t position, int64_t tap) const {
    return position * stride + tap * dilation - padding_before;
  }
  bool Has(int64_t at) const { return 0 <= at && at < size; }
};

// The windows over an input of the shape [batch, depth, height, width, channels].
struct Patches {
  std::array<WindowAxis, 3> axes;
  int64_t channels;

  // Writes one window's values in the order of the weights, with zeros for the padding.
  void Copy(const float* x, int64_t row, float* out) const {
    const auto& [depth, height, width] = axes;
    const int64_t column = row % width.positions, line = row / width.positions % height.positions;
    const int64_t planes = row / width.positions / height.positions;
    const int64_t plane = planes % depth.positions, sample = planes / depth.positions;
    for (int64_t i = 0; i < depth.window; ++i) {
      for (int64_t j = 0; j < height.window; ++j) {
        const int64_t z = depth.At(plane, i), y = height.At(line, j);
        const int64_t start = ((sample * depth.size + z) * height.size + y) * width.size;
        for (int64_t k = 0; k < width.window; ++k, out += channels) {
          if (const int64_t at = width.At(column, k);
              depth.Has(z) && height.Has(y) && width.Has(at)) {
            std::copy_n(x + (start + at) * channels, channels, out);
          } else {
            std::fill_n(out, channels, 0.0f);
          }
        }
      }
    }
  }
};

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_PATCHES_H_
