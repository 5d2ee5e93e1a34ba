// The method of `tensorverbs bench`, for programs in C.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { WARM_UPS = 2, MOST_RUNS = 201, HUGE_PAGE = 2 << 20 };

static int runs_for(size_t bytes) { return bytes > 1 << 20 ? 9 : MOST_RUNS; }

// A whole number, so that sums are exact. It varies by place, run and rank.
static float pattern(size_t index, int run, int rank) {
  return (float)(((uint32_t)(index + run) * 0x9e3779b9u >> 22) + rank);
}

static void fill(float *values, size_t count, int run, int rank) {
  for (size_t index = 0; index < count; index++) values[index] = pattern(index, run, rank);
}

// Ends the program unless the values are the sum of the first `ranks` ranks' patterns.
static void check(const float *values, size_t count, int run, int ranks) {
  size_t wrong = 0;
  for (size_t index = 0; index < count; index++)
    wrong += values[index] != pattern(index, run, 0) * ranks + ranks * (ranks - 1) / 2;
  if (wrong > 0) {
    fprintf(stderr, "in run %d, %zu of %zu elements are wrong\n", run, wrong, count);
    exit(1);
  }
}

static float *allocate(size_t bytes, int on_huge_pages) {
  size_t rounded = (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
  float *values = on_huge_pages ? aligned_alloc(HUGE_PAGE, rounded) : malloc(bytes);
  if (!values || (on_huge_pages && madvise(values, rounded, MADV_HUGEPAGE) != 0)) {
    perror("cannot get the memory");
    exit(1);
  }
  return values;
}

static int ascending(const void *left, const void *right) {
  double difference = *(const double *)left - *(const double *)right;
  return (difference > 0) - (difference < 0);
}

// `seconds` starts with the warm-ups.
static void report(const char *name, const char *operation, size_t bytes, double *seconds) {
  int runs = runs_for(bytes);
  qsort(seconds + WARM_UPS, runs, sizeof *seconds, ascending);
  printf("%s,%s,%zu,%.2f\n", name, operation, bytes, seconds[WARM_UPS + runs / 2] * 1e6);
  fflush(stdout);
}
