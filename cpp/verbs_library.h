// The functions of libibverbs, found at run time. Posting and polling are inline in its header.
#pragma once

#include <dlfcn.h>
#include <infiniband/verbs.h>

#include <cerrno>
#include <memory>
#include <stdexcept>
#include <string>
#include <system_error>

namespace ebuf::verbs {

inline void* find_symbol(const char* name) {
  static void* const library = dlopen("libibverbs.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error("libibverbs.so.1 cannot be loaded: install rdma-core");
  void* const symbol = dlsym(library, name);
  if (!symbol) throw std::runtime_error(std::string("libibverbs is too old to have ") + name);
  return symbol;
}

// Looks up a function. Some names are also macros, which expand only before a parenthesis.
#define EBUF_IBV(name) reinterpret_cast<decltype(&::name)>(find_symbol(#name))

// Checks the result of a function that returns 0 or an error number.
inline void check(int error, const char* action) {
  if (error) throw std::system_error(error < 0 ? errno : error, std::generic_category(), action);
}

// Checks and owns the result of a function that fails with null and `errno`. `parents` outlive it.
template <class T, class... Parents>
std::shared_ptr<T> own(T* object, int (*destroy)(T*), const char* action, Parents... parents) {
  if (!object) throw std::system_error(errno, std::generic_category(), action);
  return {object, [destroy, kept = std::make_tuple(parents...)](T* pointer) { destroy(pointer); }};
}

}  // namespace ebuf::verbs
