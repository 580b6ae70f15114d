#include "ops/kv_pages.h"

#include <algorithm>
#include <cstring>

#include "runtime/require.h"

namespace skipstone {

size_t KVCache::page_bytes(std::span<const KVLayer> layers, int code_bytes, bool windowed) {
  size_t bytes = 0;
  for (const KVLayer& layer : layers) {
    if ((layer.window > 0) != windowed) continue;
    const kv::Shape shape{round_up(layer.head_dim, kLanes), code_bytes};
    bytes += static_cast<size_t>(layer.heads) * shape.head_page_bytes();
  }
  return bytes;
}

KVCache::KVCache(int pages, std::vector<KVLayer> kv_layers, int code_bytes, int window_pages)
    : pages(pages),
      window_pages(window_pages),
      code_bytes(code_bytes),
      layers(std::move(kv_layers)),
      page_bytes_(page_bytes(layers, code_bytes, false)),
      window_page_bytes_(page_bytes(layers, code_bytes, true)),
      attached_(window_page_bytes_ ? pages : 0, -1),
      memory_(pages * page_bytes_ + kv::kOverreadBytes),
      window_memory_(window_pages * window_page_bytes_ + kv::kOverreadBytes) {
  for (size_t i = 0; i < layers.size(); ++i) {
    offsets_.push_back(page_bytes({layers.data(), i}, code_bytes, layers[i].window > 0));
    window_ = std::max(window_, layers[i].window);
  }
}

void KVCache::copy_page(int from, int to) {
  require(min_int(from, to) >= 0 && std::max(from, to) < pages, "there is no such page");
  std::memmove(page_data(to), page_data(from), page_bytes_);
}

void KVCache::copy_window_page(int from, int to) {
  require(min_int(from, to) >= 0 && std::max(from, to) < window_pages,
          "there is no such window page");
  std::memmove(window_page_data(to), window_page_data(from), window_page_bytes_);
}

void KVCache::attach(int page, int window_page) {
  require(page >= 0 && page < std::ssize(attached_), "there is no such page");
  require(window_page >= -1 && window_page < window_pages, "there is no such window page");
  attached_[page] = window_page;
}

void KVCache::check(const Span& span) const {
  require(int64_t{span.start} + span.length <= std::ssize(span.pages) * kv::kPageTokens,
          "a span runs past its pages");
  for (int page : span.pages) require(page >= 0 && page < pages, "there is no such page");
  if (!window_ || !span.length) return;
  const int first = std::max(span.start + 1 - window_, 0) / kv::kPageTokens;
  for (int i = first; i < ceil_div(span.start + span.length, kv::kPageTokens); ++i) {
    require(attached_[span.pages[i]] >= 0, "a page in a span's window has no window page");
  }
}

}  // namespace skipstone
