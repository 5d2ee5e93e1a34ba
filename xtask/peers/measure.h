// The method of `tensorverbs bench`, for programs in C.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

#ifndef ELEMENT
#define ELEMENT float
#endif
typedef ELEMENT element;

enum { WARM_UPS = 2, MOST_RUNS = 201, HUGE_PAGE = 2 << 20 };

static int runs_for(size_t bytes) { return bytes > 1 << 20 ? 9 : MOST_RUNS; }

// The clock of Rust's `Instant`, so that reading it costs both sides the same.
static int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000 + now.tv_nsec;
}

// A whole number, so that sums are exact. It varies by place and run, and each rank adds its number.
static int pattern(size_t index, int run) { return (uint32_t)(index + run) * 0x9e3779b9u >> 22; }

static void fill(element *values, size_t count, int run, int rank) {
  for (size_t index = 0; index < count; index++) values[index] = pattern(index, run) + rank;
}

// Ends the program unless the values are the sum of what `terms` ranks, from `rank` on, had from `first` on.
static void check(const element *values, size_t count, int run, size_t first, int rank, int terms) {
  size_t wrong = 0;
  for (size_t index = 0; index < count; index++)
    wrong += values[index] != (element)((pattern(first + index, run) + rank) * terms + terms * (terms - 1) / 2);
  if (wrong > 0) {
    fprintf(stderr, "in run %d, %zu of %zu elements are wrong\n", run, wrong, count);
    exit(1);
  }
}

static element *allocate(size_t count, int on_huge_pages) {
  size_t bytes = count * sizeof(element), rounded = (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
  element *values = on_huge_pages ? aligned_alloc(HUGE_PAGE, rounded) : malloc(bytes);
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

// `times` are in nanoseconds, and start with the warm-ups.
static void report(const char *name, const char *operation, size_t bytes, double *times) {
  int runs = runs_for(bytes);
  qsort(times + WARM_UPS, runs, sizeof *times, ascending);
  printf("%s,%s,%zu,%.3f\n", name, operation, bytes, times[WARM_UPS + runs / 2] / 1e3);
  fflush(stdout);
}
