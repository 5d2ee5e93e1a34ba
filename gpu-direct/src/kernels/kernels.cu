// The device kernels. After a change, run `cargo xtask ptx`.
//
// They give the same bits as the host's, so they are compiled with no fused multiply-add, with IEEE
// division and square root, and with subnormals. Threads share nothing, which lets the driver's
// test double run this file one thread after another. It supplies its own version of the first part.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define KERNEL(name, Arguments, ...) \
    extern "C" __global__ void __launch_bounds__(256) name(const Arguments arguments) { __VA_ARGS__(arguments); }

INLINE u64 thread_index() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
INLINE u64 thread_count() { return (u64)gridDim.x * blockDim.x; }
template <class T> INLINE T& memory_at(u64 address) { return *(T*)__cvta_global_to_generic(address); }
INLINE float root(float value) { return __fsqrt_rn(value); }
INLINE double root(double value) { return __dsqrt_rn(value); }

INLINE float f16_to_f32(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u16 f32_to_f16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

// Formats: how an element is stored, and the type in which it is worked on.

template <class To, class From> INLINE To bit_cast(From value) {
    union { From from; To to; } both = {value};
    return both.to;
}

template <class Bits> struct Integer {
    typedef Bits Stored;
    typedef Bits Value;
    static INLINE Value widen(Stored bits) { return bits; }
    static INLINE Stored narrow(Value value) { return value; }
};

// Narrowing a float makes every NaN the positive quiet one with no payload.
template <class Float, class Bits, Bits QUIET_NAN> struct Native {
    typedef Bits Stored;
    typedef Float Value;
    static INLINE Value widen(Stored bits) { return bit_cast<Float>(bits); }
    static INLINE Stored narrow(Value value) { return value != value ? QUIET_NAN : bit_cast<Bits>(value); }
};

typedef Native<float, u32, 0x7fc00000> F32;
typedef Native<double, u64, 0x7ff8000000000000> F64;

struct F16 {
    typedef u16 Stored;
    typedef float Value;
    static INLINE float widen(u16 bits) { return f16_to_f32(bits); }
    static INLINE u16 narrow(float value) { return value != value ? 0x7e00 : f32_to_f16(value); }
};

struct BF16 {
    typedef u16 Stored;
    typedef float Value;
    static INLINE float widen(u16 bits) { return bit_cast<float>((u32)bits << 16); }
    static INLINE u16 narrow(float value) {
        u32 bits = F32::narrow(value);
        return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

// Memory: a block is one element, or as many as fill whole 16-byte accesses.

template <class T, int N> struct Block { T lane[N]; };
struct alignas(16) Access { u64 low, high; };

template <class Format, int N> INLINE Block<typename Format::Value, N> load(u64 array, u64 index) {
    typedef typename Format::Stored Stored;
    constexpr int PER_ACCESS = 16 / sizeof(Stored), PER_HALF = PER_ACCESS / 2;
    Block<typename Format::Value, N> block;
    if constexpr (N == 1) {
        block.lane[0] = Format::widen(memory_at<Stored>(array + index * sizeof(Stored)));
    } else {
        UNROLL for (int first = 0; first < N; first += PER_ACCESS) {
            Access access = memory_at<Access>(array + (index + first) * sizeof(Stored));
            UNROLL for (int i = 0; i < PER_HALF; i++) {
                block.lane[first + i] = Format::widen(access.low >> 8 * sizeof(Stored) * i);
                block.lane[first + PER_HALF + i] = Format::widen(access.high >> 8 * sizeof(Stored) * i);
            }
        }
    }
    return block;
}

template <class Format, int N> INLINE void store(u64 array, u64 index, const Block<typename Format::Value, N>& block) {
    typedef typename Format::Stored Stored;
    constexpr int PER_ACCESS = 16 / sizeof(Stored), PER_HALF = PER_ACCESS / 2;
    if constexpr (N == 1) {
        memory_at<Stored>(array + index * sizeof(Stored)) = Format::narrow(block.lane[0]);
    } else {
        UNROLL for (int first = 0; first < N; first += PER_ACCESS) {
            Access access = {0, 0};
            UNROLL for (int i = 0; i < PER_HALF; i++) {
                access.low |= (u64)Format::narrow(block.lane[first + i]) << 8 * sizeof(Stored) * i;
                access.high |= (u64)Format::narrow(block.lane[first + PER_HALF + i]) << 8 * sizeof(Stored) * i;
            }
            memory_at<Access>(array + (index + first) * sizeof(Stored)) = access;
        }
    }
}

// Each structure of arguments has a twin in Rust. All fields are 8 bytes, so there is no padding.
struct Extent {
    u64 count;
    u64 is_aligned;  // Whether every array starts on a multiple of 16 bytes.
};

// Strides over the elements: in blocks where that is possible, and then one at a time.
template <class Job, class Arguments> INLINE void for_each_block(const Arguments& arguments) {
    const u64 count = arguments.extent.count;
    const u64 body = arguments.extent.is_aligned ? count - count % Job::LANES : 0;
    NO_UNROLL for (u64 index = thread_index() * Job::LANES; index < body; index += thread_count() * Job::LANES)
        Job::template run<Job::LANES>(arguments, index);
    NO_UNROLL for (u64 index = body + thread_index(); index < count; index += thread_count())
        Job::template run<1>(arguments, index);
}

#define EACH_LANE UNROLL for (int i = 0; i < N; i++)

// Copies. Each is cut into units of 16 bytes, which are numbered through all of them.

struct Copies {
    u64 units, count;
    // Each copy's source, target, length and first unit: in device memory, or else in `entries`.
    u64 table, entries[64][4];
};

INLINE u64 field(const Copies& copies, u32 copy, u32 index) {
    return copies.table ? memory_at<u64>(copies.table + 32 * (u64)copy + 8 * index) : copies.entries[copy][index];
}

template <class T> INLINE void copy_as(u64 from, u64 to, u32 len) {
    NO_UNROLL for (u32 offset = 0; offset < len; offset += sizeof(T))
        memory_at<T>(to + offset) = memory_at<T>(from + offset);
}

INLINE void copy_units(const Copies& copies) {
    u64 from = 0, to = 0, len = 0, first = 0;
    NO_UNROLL for (u64 unit = thread_index(); unit < copies.units; unit += thread_count()) {
        if (16 * (unit - first) >= len) {
            u32 low = 0;
            NO_UNROLL for (u32 high = copies.count; high - low > 1;) {
                const u32 middle = (low + high) / 2;
                if (field(copies, middle, 3) <= unit) low = middle;
                else high = middle;
            }
            from = field(copies, low, 0), to = field(copies, low, 1);
            len = field(copies, low, 2), first = field(copies, low, 3);
        }
        const u64 offset = 16 * (unit - first);
        const u32 bytes = len - offset < 16 ? len - offset : 16, bits = from | to | bytes;
        if (bits % 16 == 0) memory_at<Access>(to + offset) = memory_at<Access>(from + offset);
        else if (bits % 4 == 0) copy_as<u32>(from + offset, to + offset, bytes);
        else if (bits % 2 == 0) copy_as<u16>(from + offset, to + offset, bytes);
        else copy_as<u8>(from + offset, to + offset, bytes);
    }
}

KERNEL(copy_many, Copies, copy_units)

// Reductions.

enum Op { SUM, PRODUCT, MIN, MAX, AND, OR, XOR };

struct Fold {
    Extent extent;
    u64 op, sources, targets, divisor;
    u64 leaves;  // The largest power of two that does not exceed `sources`.
    u64 is_weighted, is_signed, is_bool;
    u64 table;  // The sources' addresses, the targets', and any weights.
};

// With no table, its words come with the launch.
struct SingleFold : Fold {
    u64 words[128];
};

INLINE u64 word(const Fold& fold, u32 index) { return memory_at<u64>(fold.table + 8 * index); }

INLINE u64 word(const SingleFold& fold, u32 index) {
    return fold.table ? memory_at<u64>(fold.table + 8 * index) : fold.words[index];
}

template <class T> constexpr bool IS_FLOAT = T(0.5) != T(0);

// The two picks differ only for a NaN or for zeros of both signs. Merging them keeps the NaN, or
// the minus sign.
template <class Bits, class T> INLINE T least(T a, T b) {
    return bit_cast<T>(Bits(bit_cast<Bits>(a < b ? a : b) | bit_cast<Bits>(b < a ? b : a)));
}
INLINE float least(float a, float b) { return least<u32, float>(a, b); }
INLINE double least(double a, double b) { return least<u64, double>(a, b); }

template <class T, int N> INLINE void combine(const Fold& fold, const Block<T, N>& left, Block<T, N>& right) {
    const T* a = left.lane;
    T* b = right.lane;
    if (fold.op == SUM) {
        EACH_LANE b[i] = a[i] + b[i];
    } else if constexpr (IS_FLOAT<T>) {
        if (fold.op == PRODUCT) { EACH_LANE b[i] = a[i] * b[i]; }
        else if (fold.op == MIN) { EACH_LANE b[i] = least(a[i], b[i]); }
        else { EACH_LANE b[i] = -least(-a[i], -b[i]); }
    } else {
        // Flipping the top bit turns the signed order into the unsigned, and flipping all reverses it.
        const T flip = T(fold.is_signed << (8 * sizeof(T) - 1)) ^ (fold.op == MAX ? ~T(0) : T(0));
        if (fold.op == PRODUCT) { EACH_LANE b[i] = 1u * a[i] * b[i]; }
        else if (fold.op == AND) { EACH_LANE b[i] &= a[i]; }
        else if (fold.op == OR) { EACH_LANE b[i] |= a[i]; }
        else if (fold.op == XOR) { EACH_LANE b[i] ^= a[i]; }
        else { EACH_LANE b[i] = T(a[i] ^ flip) < T(b[i] ^ flip) ? a[i] : b[i]; }
    }
}

template <class In, class Out> struct Reduce {
    typedef typename In::Value T;
    static constexpr int IN = sizeof(typename In::Stored), OUT = sizeof(typename Out::Stored);
    static constexpr int LANES = 16 / (IN < OUT ? IN : OUT);

    template <int N, class AnyFold> static INLINE Block<T, N> term(const AnyFold& fold, u32 source, u64 index) {
        Block<T, N> block = load<In, N>(word(fold, source), index);
        if constexpr (IS_FLOAT<T>) {
            if (fold.is_weighted) {
                const T weight = (T)bit_cast<double>(word(fold, fold.sources + fold.targets + source));
                EACH_LANE block.lane[i] *= weight;
            }
        } else if (sizeof(T) == 1 && fold.is_bool) {
            EACH_LANE block.lane[i] = block.lane[i] != 0;
        }
        return block;
    }

    // The first leaves of the tree take two sources each. Finished subtrees wait on a stack, and as
    // in counting in binary, a leaf completes as many of them as its number has trailing ones.
    template <int N, class AnyFold> static INLINE void run(const AnyFold& fold, u64 index) {
        const u32 paired = 2 * (fold.sources - fold.leaves);
        Block<T, N> top = {}, below[16];  // Enough for 65536 sources.
        u32 depth = 0;
        NO_UNROLL for (u32 source = 0; source < (u32)fold.sources; source++) {
            Block<T, N> block = term<N>(fold, source, index);
            // Within the pairs, a source's number is its leaf's with one more bit at the end.
            NO_UNROLL for (u32 path = source < paired ? source : source - paired / 2; path & 1; path >>= 1) {
                combine(fold, top, block);
                if (--depth > 0) top = below[depth - 1];
            }
            if (depth > 0) below[depth - 1] = top;
            top = block;
            depth++;
        }
        if constexpr (IS_FLOAT<T>) {
            if (fold.divisor != 1) { EACH_LANE top.lane[i] /= (T)fold.divisor; }
        }
        NO_UNROLL for (u32 target = 0; target < (u32)fold.targets; target++)
            store<Out, N>(word(fold, fold.sources + target), index, top);
    }
};

KERNEL(reduce_8, SingleFold, for_each_block<Reduce<Integer<u8>, Integer<u8>>>)
KERNEL(reduce_16, SingleFold, for_each_block<Reduce<Integer<u16>, Integer<u16>>>)
KERNEL(reduce_32, SingleFold, for_each_block<Reduce<Integer<u32>, Integer<u32>>>)
KERNEL(reduce_64, SingleFold, for_each_block<Reduce<Integer<u64>, Integer<u64>>>)
KERNEL(reduce_f64, SingleFold, for_each_block<Reduce<F64, F64>>)
KERNEL(reduce_f32, SingleFold, for_each_block<Reduce<F32, F32>>)
KERNEL(reduce_f16, SingleFold, for_each_block<Reduce<F16, F16>>)
KERNEL(reduce_bf16, SingleFold, for_each_block<Reduce<BF16, BF16>>)
KERNEL(widen_f16, SingleFold, for_each_block<Reduce<F16, F32>>)
KERNEL(widen_bf16, SingleFold, for_each_block<Reduce<BF16, F32>>)
KERNEL(finish_f16, SingleFold, for_each_block<Reduce<F32, F16>>)
KERNEL(finish_bf16, SingleFold, for_each_block<Reduce<F32, BF16>>)

// Batches: many jobs in one launch. Each has units of work, which are numbered through all of them.

struct Batch {
    u64 units, jobs;
    u64 table;  // For each job, its first unit and then its arguments. The jobs' lists follow.
};

// A job gives its list as an offset, since the host writes it before the table has an address.
template <class Arguments> INLINE Arguments with_lists_at(u64, Arguments arguments) { return arguments; }

INLINE Fold with_lists_at(u64 lists, Fold fold) {
    fold.table += lists;
    return fold;
}

// Gives the arguments of the job that has a unit, and makes `unit` count from that job's first.
template <class Arguments> INLINE Arguments job_with(const Batch& batch, u64& unit) {
    constexpr int N = sizeof(Arguments) / 8;
    constexpr u64 ENTRY = 8 + sizeof(Arguments);
    u32 low = 0;
    NO_UNROLL for (u32 high = batch.jobs; high - low > 1;) {
        const u32 middle = (low + high) / 2;
        if (memory_at<u64>(batch.table + ENTRY * middle) <= unit) low = middle;
        else high = middle;
    }
    const u64 entry = batch.table + ENTRY * low;
    unit -= memory_at<u64>(entry);
    Block<u64, N> words;
    EACH_LANE words.lane[i] = memory_at<u64>(entry + 8 + 8 * i);
    return with_lists_at(batch.table + ENTRY * batch.jobs, bit_cast<Arguments>(words));
}

// A unit is one thread's share of a tile. That is several blocks, so that finding the job costs little.
template <class Job, class Arguments> INLINE void for_each_tile(const Batch& batch) {
    constexpr u64 THREADS = 256, TILE = 4 * THREADS * Job::LANES;
    NO_UNROLL for (u64 next = thread_index(); next < batch.units; next += thread_count()) {
        u64 unit = next;
        const Arguments arguments = job_with<Arguments>(batch, unit);
        const u64 start = unit / THREADS * TILE, thread = unit % THREADS, count = arguments.extent.count;
        const u64 end = count - start < TILE ? count : start + TILE;
        const u64 body = arguments.extent.is_aligned ? end - end % Job::LANES : start;
        NO_UNROLL for (u64 index = start + thread * Job::LANES; index < body; index += THREADS * Job::LANES)
            Job::template run<Job::LANES>(arguments, index);
        NO_UNROLL for (u64 index = body + thread; index < end; index += THREADS)
            Job::template run<1>(arguments, index);
    }
}

KERNEL(reduce_many_f64, Batch, for_each_tile<Reduce<F64, F64>, Fold>)
KERNEL(reduce_many_f32, Batch, for_each_tile<Reduce<F32, F32>, Fold>)
KERNEL(reduce_many_f16, Batch, for_each_tile<Reduce<F16, F16>, Fold>)
KERNEL(reduce_many_bf16, Batch, for_each_tile<Reduce<BF16, BF16>, Fold>)
KERNEL(widen_many_bf16, Batch, for_each_tile<Reduce<BF16, F32>, Fold>)

// Optimizers.

enum Rule { SGD, MOMENTUM, NESTEROV, ADAM };

struct Step {
    Extent extent;
    u64 weights, master, gradients, state[2];
    u64 rule;
    double scale, penalty, rate, momentum, decay, deviation_scale, mean_gain, square_gain, beta2, epsilon;
};

template <class Format, class Master> struct Update {
    typedef typename Master::Value T;
    static constexpr int LANES = 16 / sizeof(typename Format::Stored);

    // Every load comes before the first store, so that they are all in flight together.
    template <int N> static INLINE void run(const Step& step, u64 index) {
        Block<T, N> gradients = load<Format, N>(step.gradients, index);
        Block<T, N> weights = load<Master, N>(step.master, index), first = {}, second = {};
        if (step.rule != SGD) first = load<Master, N>(step.state[0], index);
        if (step.rule == ADAM) second = load<Master, N>(step.state[1], index);
        T *g = gradients.lane, *w = weights.lane, *m = first.lane, *v = second.lane;

        EACH_LANE g[i] *= (T)step.scale;
        // Zero times an infinite weight would be NaN.
        if (step.penalty != 0) { EACH_LANE g[i] += (T)step.penalty * w[i]; }
        if (step.rule == ADAM) {
            EACH_LANE {
                m[i] += (T)step.mean_gain * (g[i] - m[i]);
                v[i] = (T)step.beta2 * v[i] + (T)step.square_gain * g[i] * g[i];
                const T denominator = root(v[i]) * (T)step.deviation_scale + (T)step.epsilon;
                w[i] = w[i] * (T)step.decay - (T)step.rate * m[i] / denominator;
            }
            store<Master, N>(step.state[1], index, second);
        } else {
            EACH_LANE {
                m[i] = (T)step.momentum * m[i] + g[i];
                const T ahead = g[i] + (T)step.momentum * m[i];
                w[i] -= (T)step.rate * (step.rule == SGD ? g[i] : step.rule == MOMENTUM ? m[i] : ahead);
            }
        }
        if (step.rule != SGD) store<Master, N>(step.state[0], index, first);
        store<Master, N>(step.master, index, weights);
        if (sizeof(typename Format::Stored) != sizeof(T)) store<Format, N>(step.weights, index, weights);
    }
};

KERNEL(update_f64, Step, for_each_block<Update<F64, F64>>)
KERNEL(update_f32, Step, for_each_block<Update<F32, F32>>)
KERNEL(update_f16, Step, for_each_block<Update<F16, F32>>)
KERNEL(update_bf16, Step, for_each_block<Update<BF16, F32>>)
KERNEL(update_many_f64, Batch, for_each_tile<Update<F64, F64>, Step>)
KERNEL(update_many_f32, Batch, for_each_tile<Update<F32, F32>, Step>)
KERNEL(update_many_f16, Batch, for_each_tile<Update<F16, F32>, Step>)
KERNEL(update_many_bf16, Batch, for_each_tile<Update<BF16, F32>, Step>)

struct Rounding {
    Extent extent;
    u64 master, weights;
};

template <class Format> struct Round {
    static constexpr int LANES = 8;

    template <int N> static INLINE void run(const Rounding& rounding, u64 index) {
        store<Format, N>(rounding.weights, index, load<F32, N>(rounding.master, index));
    }
};

KERNEL(round_many_f16, Batch, for_each_tile<Round<F16>, Rounding>)
KERNEL(round_many_bf16, Batch, for_each_tile<Round<BF16>, Rounding>)

// Gradients.

struct Squares {
    Extent extent;
    u64 values, sums;
};

constexpr u64 PIECE = 1024;

// A thread adds up a piece as the host does: into 16 sums in turn, then those, then what is left.
template <class Format> INLINE void sum_piece(const Squares& squares, u64 piece) {
    constexpr int N = 16;
    u64 index = piece * PIECE;
    const u64 count = squares.extent.count, end = count - index < PIECE ? count : index + PIECE;
    double sums[N] = {};
    NO_UNROLL for (; index + N <= end; index += N) {
        Block<typename Format::Value, N> block;
        if (squares.extent.is_aligned) block = load<Format, N>(squares.values, index);
        else { EACH_LANE block.lane[i] = load<Format, 1>(squares.values, index + i).lane[0]; }
        EACH_LANE sums[i] += (double)block.lane[i] * (double)block.lane[i];
    }
    double total = 0;
    EACH_LANE total += sums[i];
    NO_UNROLL for (; index < end; index++) {
        const double value = load<Format, 1>(squares.values, index).lane[0];
        total += value * value;
    }
    store<F64, 1>(squares.sums, piece, {{total}});
}

template <class Format> INLINE void sum_squares(const Squares& squares) {
    NO_UNROLL for (u64 piece = thread_index(); piece * PIECE < squares.extent.count; piece += thread_count())
        sum_piece<Format>(squares, piece);
}

// A unit is a piece.
template <class Format> INLINE void sum_many_squares(const Batch& batch) {
    NO_UNROLL for (u64 next = thread_index(); next < batch.units; next += thread_count()) {
        u64 piece = next;
        const Squares squares = job_with<Squares>(batch, piece);
        sum_piece<Format>(squares, piece);
    }
}

KERNEL(squares_f64, Squares, sum_squares<F64>)
KERNEL(squares_f32, Squares, sum_squares<F32>)
KERNEL(squares_f16, Squares, sum_squares<F16>)
KERNEL(squares_bf16, Squares, sum_squares<BF16>)
KERNEL(squares_many_f64, Batch, sum_many_squares<F64>)
KERNEL(squares_many_f32, Batch, sum_many_squares<F32>)
KERNEL(squares_many_f16, Batch, sum_many_squares<F16>)
KERNEL(squares_many_bf16, Batch, sum_many_squares<BF16>)

struct Compression {
    Extent extent;
    u64 gradients, residuals, rounded;
};

struct Compress {
    static constexpr int LANES = 8;

    template <int N> static INLINE void run(const Compression& compression, u64 index) {
        Block<float, N> owed = load<F32, N>(compression.gradients, index);
        Block<float, N> residuals = load<F32, N>(compression.residuals, index);
        EACH_LANE {
            owed.lane[i] += residuals.lane[i];
            const float lost = owed.lane[i] - BF16::widen(BF16::narrow(owed.lane[i]));
            // One overflow must not spoil every later step.
            const bool is_finite = (bit_cast<u32>(lost) & 0x7f800000) != 0x7f800000;
            residuals.lane[i] = is_finite ? lost : 0;
        }
        store<BF16, N>(compression.rounded, index, owed);
        store<F32, N>(compression.residuals, index, residuals);
    }
};

KERNEL(compress, Compression, for_each_block<Compress>)
KERNEL(compress_many, Batch, for_each_tile<Compress, Compression>)

struct Zeroing {
    Extent extent;
    u64 bytes;
};

struct Zero {
    static constexpr int LANES = 16;

    template <int N> static INLINE void run(const Zeroing& zeroing, u64 index) {
        store<Integer<u8>, N>(zeroing.bytes, index, {});
    }
};

KERNEL(zero_many, Batch, for_each_tile<Zero, Zeroing>)
