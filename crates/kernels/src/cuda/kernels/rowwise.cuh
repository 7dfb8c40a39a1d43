// The small steps between matrix products. In each, `blockIdx.x` is the row. Widths are whole chunks.
#pragma once
#include "common.cuh"

extern "C" __global__ void embed(const bf16* table, const int* tokens, float* output, int width) {
    const bf16* row = table + size_t(tokens[blockIdx.x]) * width;
    for (int i = threadIdx.x; i < width; i += blockDim.x) output[size_t(blockIdx.x) * width + i] = __bfloat162float(row[i]);
}

extern "C" __global__ void rms_norm(const float* residual, const float* weight, bf16* output, int width, float epsilon) {
    wait_for_grid_dependency();
    const float* row = residual + size_t(blockIdx.x) * width;
    const int first = threadIdx.x * Chunk::SIZE, stride = blockDim.x * Chunk::SIZE;
    float squares = 0;
    for (int at = first; at < width; at += stride) squares += Chunk(row + at).dot(Chunk(row + at));
    const float scale = rsqrtf(block_reduce(squares, Sum()) / width + epsilon);
    for (int at = first; at < width; at += stride) {
        Chunk chunk(row + at), weights(weight + at);
#pragma unroll
        for (int i = 0; i < Chunk::SIZE; ++i) chunk[i] *= scale * weights[i];
        chunk.store(output + size_t(blockIdx.x) * width + at);
    }
}

// Adds the bias, if any, to a product. A gated one has twice the width, and becomes silu(first half) * second half.
extern "C" __global__ void finish_projection(const bf16* product, const float* bias, bf16* output, int width, int gated) {
    wait_for_grid_dependency();
    const int column = (blockIdx.y * blockDim.x + threadIdx.x) * Chunk::SIZE;
    if (column >= width) return;
    const auto biased = [&](int at) {
        Chunk chunk(product + size_t(blockIdx.x) * width * (1 + gated) + at), added = bias ? Chunk(bias + at) : Chunk(uint4());
#pragma unroll
        for (int i = 0; i < Chunk::SIZE; ++i) chunk[i] += added[i];
        return chunk;
    };
    Chunk chunk = biased(column);
    if (gated) {
        Chunk up = biased(width + column);
#pragma unroll
        for (int i = 0; i < Chunk::SIZE; ++i) chunk[i] = __fdividef(chunk[i], 1 + __expf(-chunk[i])) * up[i];
    }
    chunk.store(output + size_t(blockIdx.x) * width + column);
}

extern "C" __global__ void add_bias(float* sum, const float* bias, int width) {
    for (int i = threadIdx.x; i < width; i += blockDim.x) sum[size_t(blockIdx.x) * width + i] += bias[i];
}

// Normalises and rotates the first `heads` heads. A thread takes a chunk from each half of a head.
// `weight` and `frequencies` may each be null.
extern "C" __global__ void apply_rope(bf16* x, Segments segments, int width, int heads, int size, const float* weight, float epsilon,
                                      const float* frequencies, float gain) {
    __shared__ __align__(16) float sines[64], cosines[64];
    wait_for_grid_dependency();
    const int half = size / 2, lanes = half / Chunk::SIZE, index = blockIdx.y * blockDim.x + threadIdx.x;
    const int head = index / lanes, at = index % lanes * Chunk::SIZE;
    bf16* values = x + size_t(blockIdx.x) * width + head * size + at;
    const auto load = [&](int offset) { return head < heads ? Chunk(values + offset) : Chunk(uint4()); };
    Chunk low = load(0), high = load(half);
    if (threadIdx.x < half) {
        const float angle = frequencies ? segments.row(blockIdx.x).position * frequencies[threadIdx.x] : 0;
        sincosf(angle, &sines[threadIdx.x], &cosines[threadIdx.x]);
    }
    if (weight) {
        float squares = low.dot(low) + high.dot(high);
        for (int distance = 1; distance < lanes; distance *= 2) squares += __shfl_xor_sync(ALL_LANES, squares, distance);
        gain *= rsqrtf(squares / size + epsilon);
    }
    __syncthreads();
    if (head >= heads) return;
    Chunk sine(sines + at), cosine(cosines + at);
#pragma unroll
    for (int i = 0; i < Chunk::SIZE; ++i) {
        const float first = low[i] * gain * (weight ? weight[at + i] : 1), second = high[i] * gain * (weight ? weight[half + at + i] : 1);
        low[i] = first * cosine[i] - second * sine[i];
        high[i] = second * cosine[i] + first * sine[i];
    }
    low.store(values);
    high.store(values + half);
}

extern "C" __global__ void store(const uint4* keys_values, Paged cache) {
    wait_for_grid_dependency();
    const Segment row = cache.segments.row(blockIdx.x);
    const int chunks = cache.head_size / Chunk::SIZE, width = 2 * cache.kv_heads * chunks;
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        const int head = i / chunks;
        uint4* sheet = head < cache.kv_heads ? cache.keys(row.table, row.position, head)
                                             : cache.values(row.table, row.position, head - cache.kv_heads);
        sheet[chunk_index(row.position % PAGE_TOKENS, i % chunks)] = keys_values[size_t(blockIdx.x) * width + i];
    }
}

struct Piece {
    const float* __restrict__ from;
    float* __restrict__ to;
    long long length;
};

// Here the row is a piece.
extern "C" __global__ void copy_pieces(const Piece* pieces) {
    const Piece piece = pieces[blockIdx.x];
    for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < piece.length; i += gridDim.y * blockDim.x) piece.to[i] = piece.from[i];
}
