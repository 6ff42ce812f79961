#pragma once

#include <cstdint>

namespace tvlt {

// A tensor's `data_ptr()`, which becomes whatever pointer is asked for.
struct Address {
  uintptr_t value;
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(value);
  }
};

}  // namespace tvlt
