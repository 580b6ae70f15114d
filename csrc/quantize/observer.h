// Watches the rows that enter a product while a model is calibrated.
#pragma once

#include <bit>
#include <vector>

#include "quantize/pack.h"

namespace skipstone {

struct Observer {
  Observer(int width, bool record_rows) : width(width), record_rows(record_rows), power(width) {}

  // Only one thread at a time may call it.
  void observe(const float* row) {
    add_power({DType::kF32, row, 1, width}, power.data());
    if (!record_rows) return;
    rows.resize(rows.size() + width);
    uint16_t* out = rows.data() + rows.size() - width;
    for (int k = 0; k < width; ++k) {
      out[k] = static_cast<uint16_t>((std::bit_cast<uint32_t>(row[k]) + 0x8000u) >> 16);
    }
  }

  const int width;
  const bool record_rows;
  std::vector<double> power;   // See `add_power`.
  std::vector<uint16_t> rows;  // In bfloat16, until the caller takes them away.
};

}  // namespace skipstone
