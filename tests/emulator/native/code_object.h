// A code object is the text "<architecture> <path>". The file at that path is locked until the
// compiler has finished with <path>.so.
#pragma once

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <string>

namespace emulator {

// Null, with a `cause`, if the build failed.
inline void* load_code_object(const std::string& text, std::string& cause) {
  const std::string path = text.substr(text.find(' ') + 1);
  const int lock = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  flock(lock, LOCK_SH);
  close(lock);
  void* library = dlopen((path + ".so").c_str(), RTLD_NOW);
  if (!library) cause = dlerror() + (". The compiler's messages are in " + path);
  return library;
}

}  // namespace emulator
