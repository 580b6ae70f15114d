// A random transformer encoder, as the program that Python would write for it.
#pragma once

#include <deque>

#include "ops/encoder/program.h"
#include "tests/random_layer.h"

namespace skipstone::test {

struct EncoderShape {
  int layers, heads, dim, inner;
  bool pre_norm;  // Like a vision tower's layers, rather than BERT's.

  int width() const { return heads * dim; }
};

// It reads one matrix of floats. Its caller adds the ops that follow the layers, and the output.
class RandomEncoder {
 public:
  struct Layer {
    RandomLayer qkv, out, up, down;
  };
  static constexpr float kEps = 1e-6f;

  RandomEncoder(Runtime& runtime, EncoderShape shape, DType type)
      : shape(shape),
        type(type),
        weight(random_floats(shape.width(), 0.2)),
        bias(random_floats(shape.width(), 0.2)) {
    for (float& w : weight) w += 1;
    const int width = shape.width();
    for (int i = 0; i < shape.layers; ++i) {
      layers.push_back({{runtime, type, width, 3 * width, Epilogue::kStore},
                        {runtime, type, width, width, Epilogue::kAdd},
                        {runtime, type, width, shape.inner,
                         shape.pre_norm ? Epilogue::kGelu : Epilogue::kExactGelu},
                        {runtime, type, shape.inner, width, Epilogue::kAdd}});
    }
  }

  // Returns the buffer of the last hidden states. `observer` sees the first layer's input.
  int write(encoder::Program& program, Observer* observer = nullptr) const {
    const int width = shape.width();
    const int h = program.add_buffer(width), x = shape.pre_norm ? program.add_buffer(width) : h;
    const int qkv = program.add_buffer(3 * width), attended = program.add_buffer(width);
    const int inner = program.add_buffer(shape.inner);
    const SelfAttentionOptions attention{
        shape.heads, shape.dim, 1 / std::sqrt(static_cast<float>(shape.dim)),
        width,       2 * width, is_quantized(type)};
    program.input(h);
    for (const Layer& layer : layers) {
      program.layer_norm(weight, bias, kEps, h, x);
      program.linear(layer.qkv.linear(), x, qkv, std::exchange(observer, nullptr));
      program.attend(attention, qkv, attended);
      program.linear(layer.out.linear(), attended, h, nullptr);
      program.layer_norm(weight, bias, kEps, h, x);
      program.linear(layer.up.linear(), x, inner, nullptr);
      program.linear(layer.down.linear(), inner, h, nullptr);
    }
    return h;
  }

  const EncoderShape shape;
  const DType type;
  Floats weight, bias;  // Of every norm.
  std::deque<Layer> layers;
};

}  // namespace skipstone::test
