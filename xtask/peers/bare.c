// usage: bare NAME transfer|allreduce[,...] BYTES...
// Two threads on huge pages, each doing half of the work in one plain pass, with no protocol.
#define _GNU_SOURCE
#include <omp.h>
#include <stdatomic.h>
#include <string.h>

#include "measure.h"

static struct {
  _Alignas(128) atomic_long count;
} meetings[2];

static void meet(int thread) {
  long count = ++meetings[thread].count;
  while (meetings[1 - thread].count < count) continue;
}

static void add_into_both(float *restrict one, float *restrict other, size_t count) {
  for (size_t index = 0; index < count; index++) one[index] = other[index] = one[index] + other[index];
}

static void measure(const char *name, const char *operation, size_t bytes) {
  int reduces = strcmp(operation, "allreduce") == 0;
  size_t count = bytes / sizeof(float);
  float *buffers[2] = {allocate(count, 1), allocate(count, 1)};
  double times[WARM_UPS + MOST_RUNS];
#pragma omp parallel num_threads(2)
  for (int run = 0, thread = omp_get_thread_num(); run < WARM_UPS + runs_for(bytes); run++) {
    size_t first = thread ? count / 2 : 0, share = thread ? count - first : count / 2;
    fill(buffers[thread], count, run, thread);
    meet(thread);
    int64_t start = nanoseconds();
    if (reduces) add_into_both(buffers[0] + first, buffers[1] + first, share);
    else memcpy(buffers[1] + first, buffers[0] + first, share * sizeof(float));
    meet(thread);
    if (thread == 0) times[run] = nanoseconds() - start;
    check(buffers[thread], count, run, 0, 0, reduces ? 2 : 1);
  }
  report(name, operation, bytes, times);
  free(buffers[0]);
  free(buffers[1]);
}

int main(int argc, char **argv) {
  if (argc < 4 || omp_get_num_procs() < 2) {
    fputs("usage, with two cores: bare NAME transfer|allreduce BYTES...\n", stderr);
    return 2;
  }
  for (char *rest = argv[2], *operation; (operation = strsep(&rest, ","));)
    for (int index = 3; index < argc; index++) measure(argv[1], operation, strtoull(argv[index], NULL, 10));
}
