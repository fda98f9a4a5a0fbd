// Attention for one query, as when a token is generated. torch's kernel takes far longer to set up than this runs.
#define AT_PER_OPERATOR_HEADERS  // much less to parse
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include <numeric>

#include "weights.h"

namespace torch_pjrt {
namespace {

using at::Tensor;

// The keys or the values of one head, which are read once for all the queries that share them.
template <class Take>
void in_panels(const Tensor& cache, int64_t batch, int64_t head, Take take) {
  const auto type = cache.scalar_type();
  const auto format = type == at::kFloat ? Format::kFloat32 : type == at::kBFloat16 ? Format::kBFloat16 : Format::kFloat16;
  const Weight::Layout layout{cache.size(2), cache.size(3), format, {}, 0, 0, 0, 0, {Format(-1), Format(-1), Format(-1)}};
  void* const data = static_cast<char*>(cache.data_ptr()) + (batch * cache.stride(0) + head * cache.stride(1)) * cache.itemsize();
  Weight(layout, &data).in_panels(0, layout.rows, true, take);
}

Tensor with_dense_rows(const Tensor& x) { return x.stride(3) == 1 && x.stride(2) == x.size(3) ? x : x.contiguous(); }

// Returns the result and the logarithm of each total, as torch's flash attention does.
std::tuple<Tensor, Tensor> attend_one_query(const Tensor& given_query, const Tensor& given_key, const Tensor& given_value, double,
                                            bool, const std::optional<Tensor>& mask, std::optional<double> scale) {
  const auto query = given_query.to(at::kFloat).contiguous(), key = with_dense_rows(given_key), value = with_dense_rows(given_value);
  const auto batches = query.size(0), heads = query.size(1), width = query.size(3), length = key.size(2), sharing = heads / key.size(1);
  const auto options = query.options();
  auto scores = at::empty({batches, heads, 1, length}, options), out = at::zeros(query.sizes(), options);
  auto logarithms = at::empty({batches, heads, 1}, options);
  float *const all_scores = scores.data_ptr<float>(), *const largest = logarithms.data_ptr<float>(), *const results = out.data_ptr<float>();
  const auto each_query = [&](const Tensor& cache, auto take) {
    for (int64_t shared = 0; shared < batches * key.size(1); shared++) {
      in_panels(cache, shared / key.size(1), shared % key.size(1), [&](int64_t first, const Panel& panel) {
        for (auto row = shared * sharing; row < (shared + 1) * sharing; row++) take(row, all_scores + row * length + first, panel);
      });
    }
  };
  each_query(key, [&, queries = query.data_ptr<float>()](int64_t row, float* own, const Panel& panel) {
    kernels_for(panel).dot_one(panel, queries + row * width, own, 0);
  });

  const auto bias = mask ? mask->to(at::kFloat).expand(scores.sizes()) : Tensor();
  const float factor = scale.value(), none = 0;
  for (int64_t row = 0; row < batches * heads; row++) {
    auto* const own = all_scores + row * length;
    const auto* const added = mask ? bias.data_ptr<float>() + row / heads * bias.stride(0) + row % heads * bias.stride(1) : &none;
    const auto step = mask ? bias.stride(3) : 0;
    float top = -INFINITY;
    for (int64_t i = 0; i < length; i++) top = std::max(top, own[i] = own[i] * factor + added[i * step]);
    largest[row] = top = top == -INFINITY ? 0 : top;
    for (int64_t i = 0; i < length; i++) own[i] -= top;
  }
  scores.exp_();

  each_query(value, [&](int64_t row, float* own, const Panel& panel) { kernels_for(panel).add_scaled(panel, own, results + row * width); });
  for (int64_t row = 0; row < batches * heads; row++) {
    const auto sum = std::reduce(all_scores + row * length, all_scores + (row + 1) * length, 0.0);
    const float total = sum == 0 ? 1 : sum;  // a query that sees no key gives zeros
    for (int64_t i = 0; i < width; i++) results[row * width + i] /= total;
    largest[row] += std::log(total);
  }
  return {out, logarithms};
}

}  // namespace
}  // namespace torch_pjrt

TORCH_LIBRARY_FRAGMENT(torch_pjrt, m) {
  m.def("attend_one_query(Tensor query, Tensor key, Tensor value, float dropout_p, bool is_causal, *, Tensor? attn_mask, float? scale)"
        " -> (Tensor, Tensor)", &torch_pjrt::attend_one_query);
}
