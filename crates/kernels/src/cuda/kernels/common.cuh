// What all kernels share: the cache's layout, and reductions.
#pragma once
#include <cuda_bf16.h>

using bf16 = __nv_bfloat16;

constexpr int PAGE_TOKENS = 64;
constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
// A finite stand-in for the maximum of no scores, so that subtracting it makes no NaN.
constexpr float LOWEST = -1e30f;

// The lines of `dsas_method::Factors`.
enum FactorLine { FLOOR, VIEW, FROM_QUESTION, FROM_KEY, FROM_IRRELEVANT };

// The kernels that `driver.rs` starts early call this before they touch memory. It waits for the kernel before, and
// then lets the next one start.
__device__ inline void wait_for_grid_dependency() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ inline unsigned pack_pair(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Eight values in the 16 bytes that a thread loads at once.
struct Chunk {
    static constexpr int SIZE = 8;
    float values[SIZE];

    __device__ explicit Chunk(uint4 bits) {
        const unsigned pairs[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
        for (int i = 0; i < SIZE; ++i) values[i] = __uint_as_float(i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16);
    }

    __device__ explicit Chunk(const bf16* source) : Chunk(*reinterpret_cast<const uint4*>(source)) {}

    __device__ explicit Chunk(const float* source) {
        const float4 low = reinterpret_cast<const float4*>(source)[0], high = reinterpret_cast<const float4*>(source)[1];
        values[0] = low.x, values[1] = low.y, values[2] = low.z, values[3] = low.w;
        values[4] = high.x, values[5] = high.y, values[6] = high.z, values[7] = high.w;
    }

    __device__ float& operator[](int i) { return values[i]; }

    __device__ float dot(const Chunk& other) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < SIZE; ++i) sum += values[i] * other.values[i];
        return sum;
    }

    __device__ void store(bf16* target) const {
        const auto pair = [&](int i) { return pack_pair(values[i], values[i + 1]); };
        *reinterpret_cast<uint4*>(target) = make_uint4(pair(0), pair(2), pair(4), pair(6));
    }
};

// A sheet of ROWS rows is cut into panels 128 bytes wide, and each row of a panel has its chunks permuted so that
// eight rows lie in different banks. Tensor cores want this of shared memory, so a page is copied there as it is.
constexpr int PANEL_CHUNKS = 8, PANEL_ROW_BYTES = 128;
template <int ROWS = PAGE_TOKENS> __device__ int chunk_index(int row, int chunk) {
    return (chunk / PANEL_CHUNKS * ROWS + row) * PANEL_CHUNKS + (chunk ^ row) % PANEL_CHUNKS;
}

struct Segment {
    // `position` is its first row's, and `table` is where its sequence's pages start in `Paged::tables`.
    int first_row, rows, position, table;
};

struct Segments {
    const Segment* all;
    int count;

    // A row of the batch, as a segment of its own.
    __device__ Segment row(int row) const {
        int index = 0;
        for (int after = count; index + 1 < after;) {
            const int middle = (index + after) / 2;
            (all[middle].first_row <= row ? index : after) = middle;
        }
        return {row, 1, all[index].position + row - all[index].first_row, all[index].table};
    }
};

// One layer of the cache, as a batch sees it. A page holds, for each key head, a sheet of keys and one of values.
struct Paged {
    uint4* pages;
    const int* tables;
    Segments segments;
    int layer, layers, kv_heads, head_size;

    __device__ int sheet_chunks() const { return PAGE_TOKENS * head_size / Chunk::SIZE; }

    // The sheet that holds a position.
    __device__ uint4* keys(int table, int position, int head) const {
        const size_t page = tables[table + position / PAGE_TOKENS * layers + layer];
        return pages + (page * kv_heads + head) * 2 * sheet_chunks();
    }

    __device__ uint4* values(int table, int position, int head) const { return keys(table, position, head) + sheet_chunks(); }
};

struct Sum {
    template <typename T> __device__ T operator()(T a, T b) const { return a + b; }
};

struct Max {
    template <typename T> __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

// Combines each run of `lanes` lanes. Every lane gets its run's result.
template <int lanes = WARP, typename T, typename Op> __device__ T warp_reduce(T value, Op op) {
#pragma unroll
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
        value = op(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Every thread of the block must call it, and gets the result.
template <typename T, typename Op> __device__ T block_reduce(T value, Op op) {
    __shared__ T partial[WARP];
    value = warp_reduce(value, op);
    __syncthreads();
    if (threadIdx.x % WARP == 0) partial[threadIdx.x / WARP] = value;
    __syncthreads();
    value = partial[0];
    for (int warp = 1; warp < blockDim.x / WARP; ++warp) value = op(value, partial[warp]);
    return value;
}

// The table of `dsas_method::Factors`. Its width is 0 for plain attention.
struct Factors {
    const float* table;
    int width, logarithms;

    __device__ const float* line(int index) const { return table + index * width; }
    // The line that a row sees the columns through, or 0 if it is plain.
    __device__ int view(int row) const { return row < width ? int(line(VIEW)[row]) : 0; }
};

// `unscale` undoes the scale that `score` is still to get.
__device__ inline float steer(float score, float factor, bool logarithm, float unscale) {
    return logarithm ? fmaf(factor, unscale, score) : score * factor;
}
