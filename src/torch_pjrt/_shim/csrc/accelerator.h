// Makes a bare index, as in `torch.device(0)` or `x.to(0)`, mean this device.
//
// torch's parser of arguments asks `getAccelerator`, which has a fixed list without XLA, and no hook. The parser is in
// libtorch_python and the function in libtorch_cpu, so each call goes through one slot of the dynamic linker's table.
// We put our own function in that slot. No other library's calls change.
#pragma once

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <torch/csrc/Device.h>
#include <unistd.h>

#include <span>
#include <string_view>

#include "device.h"

namespace torch_pjrt {

inline std::optional<c10::DeviceType> xla_as_accelerator(bool) { return kXLA; }

// The slots through which the library that holds `address` reaches a symbol of another.
inline std::vector<void**> slots_of(const void* address, std::string_view symbol) {
  Dl_info info;
  link_map* library = nullptr;
  if (!dladdr1(address, &info, reinterpret_cast<void**>(&library), RTLD_DL_LINKMAP)) return {};
  std::array<Elf64_Addr, DT_NUM> tags{};
  for (const auto* entry = library->l_ld; entry->d_tag != DT_NULL; entry++) {
    if (entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_ptr;
  }
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(tags[DT_SYMTAB]);
  const auto* names = reinterpret_cast<const char*>(tags[DT_STRTAB]);
  std::vector<void**> slots;
  for (const auto [table, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
    for (const auto& each : std::span(reinterpret_cast<const Elf64_Rela*>(tags[table]), tags[size] / sizeof(Elf64_Rela))) {
      if (names + symbols[ELF64_R_SYM(each.r_info)].st_name != symbol) continue;
      slots.push_back(reinterpret_cast<void**>(library->l_addr + each.r_offset));
    }
  }
  return slots;
}

inline bool become_accelerator() {
  const auto slots = slots_of(reinterpret_cast<const void*>(&THPDevice_New), "_ZN2at11accelerator14getAcceleratorEb");
  const uintptr_t page = getpagesize();
  for (auto* slot : slots) {
    // Some builds have the table made read-only once it is filled.
    if (mprotect(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(slot) & -page), page, PROT_READ | PROT_WRITE)) return false;
    *slot = reinterpret_cast<void*>(&xla_as_accelerator);
  }
  return !slots.empty();
}

}  // namespace torch_pjrt
