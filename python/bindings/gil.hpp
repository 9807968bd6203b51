#pragma once

// Python ends a daemon thread that asks for the GIL during shutdown, by unwinding its stack. In C++
// frames that aborts the process. So such a thread sleeps until the exit, as in Python 3.14.

#include <unistd.h>

#include "common.hpp"

namespace splitfuse::python {

[[noreturn]] inline void sleep_until_exit() {
  for (;;) pause();
}

/// Lets other Python threads run until the end of the scope.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      sleep_until_exit();
    }
  }

 private:
  PyThreadState* state_;
};

/// Calls back into Python from within a `WithoutGil`.
template <class Callback>
void with_gil(const Callback& callback) {
  PyGILState_STATE state{};
  try {
    if (Py_IsInitialized() == 0) sleep_until_exit();
    state = PyGILState_Ensure();
    callback();
  } catch (const std::exception&) {
    PyGILState_Release(state);
    throw;
  } catch (...) {
    sleep_until_exit();
  }
  PyGILState_Release(state);
}

}  // namespace splitfuse::python
