// For calls to torch's CPU kernels that are no part of the user's own CPU work.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

// A build of torch may lack any of these.
extern "C" [[gnu::weak]] void omp_set_num_threads(int);
extern "C" [[gnu::weak]] int omp_pause_resource_all(int);
extern "C" [[gnu::weak]] int MKL_Set_Num_Threads_Local(int);

namespace torch_pjrt {

// While it lives, kernels use this thread alone, and see none of its modes. It may be the user's own thread.
class Alone {
  const int threads_ = at::get_num_threads();  // the first one on a thread sets OpenMP up, so it comes first
  const int blas_threads_ = MKL_Set_Num_Threads_Local ? MKL_Set_Num_Threads_Local(1) : 0;
  const c10::impl::ForceDispatchKeyGuard plain_{
      c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  const at::DisableRecordFunctionGuard unobserved_;

 public:
  Alone() {
    if (omp_set_num_threads) omp_set_num_threads(1);
  }
  ~Alone() {
    if (omp_set_num_threads) omp_set_num_threads(threads_);
    if (MKL_Set_Num_Threads_Local) MKL_Set_Num_Threads_Local(blas_threads_);
  }
};

// Ends the spinning of the threads that have helped this one. Its next parallel op starts them again.
inline void rest_openmp() {
  constexpr int kSoft = 1;  // the settings stay
  if (omp_pause_resource_all) omp_pause_resource_all(kSoft);
}

}  // namespace torch_pjrt
