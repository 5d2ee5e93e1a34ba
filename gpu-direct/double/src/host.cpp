// Runs the kernels' own source on the host, one thread after another.

#include <cmath>
#include <cstdint>
#include <cstring>

#define INLINE inline
#define UNROLL
#define NO_UNROLL

struct Kernel {
    void (*run)(const void* arguments);
    size_t argument_bytes;
    const char* name;
    const Kernel* next;
};

static const Kernel* kernels;

#define KERNEL(name, Arguments, ...)                                             \
    static void name(const void* arguments) { __VA_ARGS__(*(const Arguments*)arguments); } \
    static const Kernel name##_kernel = {name, sizeof(Arguments), #name, kernels};   \
    [[maybe_unused]] static const Kernel* name##_listed = kernels = &name##_kernel;

// The driver's lock lets one kernel run at a time.
static struct {
    uint64_t thread, threads;
    void* context;
    void* (*reach)(void* context, size_t address, size_t len);
} running;

static uint64_t thread_index() { return running.thread; }
static uint64_t thread_count() { return running.threads; }
static float root(float value) { return __builtin_sqrtf(value); }
static double root(double value) { return __builtin_sqrt(value); }

template <class T> static T& memory_at(uint64_t address) {
    static T nowhere;
    void* found = running.reach(running.context, address, sizeof(T));
    return found ? *(T*)found : nowhere;
}

static float f16_to_f32(uint16_t bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                            : exponent     ? ldexpf(1024 + fraction, exponent - 25)
                                           : ldexpf(fraction, -24);
    return bits >> 15 ? -magnitude : magnitude;
}

// As `cvt.rn.f16.f32`, whose NaN is not the one that the kernels store.
static uint16_t f32_to_f16(float value) {
    if (value != value) return 0x7fff;
    const float magnitude = fabsf(value);
    const int sign = std::signbit(value) << 15;
    if (magnitude >= 65520) return sign | 0x7c00;
    const int exponent = magnitude < 0x1p-14f ? -14 : ilogbf(magnitude);
    // The leading bit, or a carry from rounding, adds to the exponent.
    return sign | (((exponent + 14) << 10) + (int)rintf(ldexpf(magnitude, 10 - exponent)));
}

#include "kernels.cu"

extern "C" const Kernel* double_find_kernel(const char* name, size_t* argument_bytes) {
    const Kernel* kernel = kernels;
    while (kernel && strcmp(kernel->name, name) != 0) kernel = kernel->next;
    if (kernel) *argument_bytes = kernel->argument_bytes;
    return kernel;
}

extern "C" void double_run_kernel(const Kernel* kernel, const void* arguments, uint64_t threads, void* context,
                                  void* (*reach)(void*, size_t, size_t)) {
    // Backwards, since no order is promised.
    for (running = {threads, threads, context, reach}; running.thread-- > 0;) kernel->run(arguments);
}
