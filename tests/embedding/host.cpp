// `plait_plugin_host PLUGIN FUNCTION` loads a plug-in, calls it and unloads it, twice, and then goes on
// living.
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>

int main(int count, char** arguments) {
  for (int round = 0; round < 2 && count == 3; ++round) {
    void* plugin = dlopen(arguments[1], RTLD_NOW);
    const auto work = reinterpret_cast<bool (*)()>(plugin != nullptr ? dlsym(plugin, arguments[2]) : nullptr);
    if (work == nullptr) std::puts(dlerror());  // NOLINT(concurrency-mt-unsafe): per thread
    if (work == nullptr || !work() || dlclose(plugin) != 0) return 1;
    usleep(50'000);  // For a thread whose code is gone to crash.
  }
  // The plug-in's handlers for a fork must have gone with it, or still work.
  if (fork() == 0) _exit(0);
  int status = 1;
  wait(&status);
  return count == 3 && status == 0 ? 0 : 1;
}
