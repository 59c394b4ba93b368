// Turns a broken rule, a crash or a hang into a report. `@0x...` in it is an offset in the kernel.
#include <dlfcn.h>
#include <execinfo.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <set>

#include "state.h"

namespace emu {

std::string fault;

namespace {

constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGVTALRM};
struct sigaction earlier_actions[std::size(kSignals)];
sigset_t earlier_mask;
timer_t watchdog;

void on_signal(int number, siginfo_t* info, void*) {
  if (number == SIGVTALRM) fail("still running after %d s", launch.seconds);
  if (number == SIGFPE) fail("an integer is divided by zero");
  fail("the address %p is out of bounds", info->si_addr);
}

}  // namespace

std::string location(const void* return_address) {
  Dl_info found, kernel;
  dladdr(launch.entry, &kernel);
  if (!dladdr(return_address, &found) || found.dli_fbase != kernel.dli_fbase) return "";
  char text[32];
  const char* const call = static_cast<const char*>(return_address) - 1;
  snprintf(text, sizeof text, "@%#lx", call - static_cast<char*>(kernel.dli_fbase));
  return text;
}

void fail(const char* format, ...) {
  char cause[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(cause, sizeof cause, format, arguments);
  va_end(arguments);
  fault = std::string(cause) + "\n  in thread " + std::to_string(thread_index) + " of block " +
          std::to_string(block_index);
  void* frames[32];
  for (int i = 0, count = backtrace(frames, std::size(frames)); i < count; ++i)
    fault += location(frames[i]);
  abandon_launch();
}

void check_global(u64 address, u32 bytes) {
  for (const Allocation* a = launch.allocations; a->end; ++a)
    if (address >= a->begin && address < a->end && bytes <= a->end - address) return;
  fail("global address %#llx is out of bounds: no tensor holds it", address);
}

void report_deadlock() {
  fault = "deadlock";
  std::set<const void*> reported;
  for (const Warp& warp : warps) {
    for (const Thread& thread : warp.lanes) {
      if (!thread.warp || !(warp.alive & thread.bit()) || !reported.insert(thread.site).second)
        continue;
      fault += "\n  thread " + std::to_string(thread.index) + " of block " +
               std::to_string(warp.block->index) + " waits in " + thread.waits_for +
               location(thread.site);
    }
  }
  abandon_launch();
}

SignalGuard::SignalGuard() {
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO;
  pthread_sigmask(SIG_SETMASK, nullptr, &earlier_mask);
  for (size_t i = 0; i < std::size(kSignals); ++i)
    sigaction(kSignals[i], &action, &earlier_actions[i]);

  sigevent event = {};
  event.sigev_notify = SIGEV_THREAD_ID;
  event.sigev_signo = SIGVTALRM;
  event._sigev_un._tid = gettid();
  timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &watchdog);
  const itimerspec limit = {{}, {launch.seconds, 0}};
  timer_settime(watchdog, 0, &limit, nullptr);
}

// A handler never returns, so its signal is still blocked.
SignalGuard::~SignalGuard() {
  timer_delete(watchdog);
  for (size_t i = 0; i < std::size(kSignals); ++i)
    sigaction(kSignals[i], &earlier_actions[i], nullptr);
  pthread_sigmask(SIG_SETMASK, &earlier_mask, nullptr);
}

// Kernels are built with -fsanitize, which calls these.
extern "C" void __ubsan_handle_type_mismatch_v1_abort(void*, void* address) {
  fail("the address %p is not aligned for its type", address);
}
extern "C" void __ubsan_handle_out_of_bounds_abort(void*, void* index) {
  fail("the array index %d is out of bounds", int(reinterpret_cast<u64>(index)));
}
extern "C" void __ubsan_handle_shift_out_of_bounds_abort(void*, void*, void* count) {
  fail("a shift by %d bits is undefined", int(reinterpret_cast<u64>(count)));
}

}  // namespace emu
