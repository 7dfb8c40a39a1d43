// Attention on `mma.sync`, for sm_80 and later, a page of keys at a time. Prefill uses tall tiles, and decode short ones.
#pragma once
#include "attention.cuh"

namespace ampere {

template <int ROWS = PAGE_TOKENS> __device__ unsigned chunk_address(unsigned sheet, int row, int chunk) {
    return sheet + chunk_index<ROWS>(row, chunk) * sizeof(uint4);
}

// Slots from `tokens` on are zeroed: they may hold an earlier sequence's NaN, which a weight of 0 would not cancel.
template <int SIZE, int THREADS> __device__ void fetch_sheet(unsigned shared, const uint4* sheet, int tokens) {
#pragma unroll
    for (int pass = 0; pass < PAGE_TOKENS * SIZE / Chunk::SIZE / THREADS; ++pass) {
        const unsigned index = pass * THREADS + threadIdx.x;
        const int token = pass * THREADS / PANEL_CHUNKS % PAGE_TOKENS + threadIdx.x / PANEL_CHUNKS;
        copy_async(shared + index * sizeof(uint4), sheet + index, token < tokens);
    }
}

template <int SIZE, int WARPS, int BANDS> __device__ void attend(const Attention& job, const Paged& cache) {
    constexpr int THREADS = WARPS * WARP, LINES = WARPS * BANDS * 16, CHUNKS = SIZE / Chunk::SIZE;
    wait_for_grid_dependency();
    const Tile<LINES, PAGE_TOKENS> tile(job, cache);
    if (tile.lines <= 0) return;

    const unsigned queries = shared_address(dynamic_shared_memory);
    const unsigned keys = queries + LINES * SIZE * sizeof(bf16), values = keys + PAGE_TOKENS * SIZE * sizeof(bf16);
    const auto fetch_keys = [&](int first) {
        fetch_sheet<SIZE, THREADS>(keys, cache.keys(tile.segment.table, first, tile.kv_head), tile.end - first);
    };
    if (tile.from < tile.to) {
        fetch_keys(tile.from);
        for (int index = threadIdx.x; index < LINES * CHUNKS; index += THREADS) {
            const int line = index / CHUNKS, chunk = index % CHUNKS;
            copy_async(chunk_address<LINES>(queries, line, chunk), job.queries + tile.head_index(line) * SIZE + chunk * Chunk::SIZE, true);
        }
    }

    const int lane = threadIdx.x % WARP, warp_line = threadIdx.x / WARP * BANDS * 16;
    OnlineSoftmax<SIZE> bands[BANDS];
#pragma unroll
    for (int band = 0; band < BANDS; ++band) bands[band].begin(tile, warp_line + band * 16);

    for (int first = tile.from; first < tile.to; first += PAGE_TOKENS) {
        await_copies();
        __syncthreads();
        fetch_sheet<SIZE, THREADS>(values, cache.values(tile.segment.table, first, tile.kv_head), tile.end - first);

        Fragment<PAGE_TOKENS> scores[BANDS] = {};
#pragma unroll
        for (int step = 0; step < SIZE / 16; ++step) {
            unsigned query[BANDS][4], key[4];
#pragma unroll
            for (int band = 0; band < BANDS; ++band) {
                load_matrices(query[band], chunk_address<LINES>(queries, warp_line + band * 16 + lane % 16, 2 * step + lane / 16));
            }
#pragma unroll
            for (int pair = 0; pair < PAGE_TOKENS / 16; ++pair) {
                load_matrices(key, chunk_address(keys, lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2) + pair * 16 * PANEL_ROW_BYTES);
#pragma unroll
                for (int band = 0; band < BANDS; ++band) {
                    multiply_add(scores[band].parts[2 * pair], query[band], key[0], key[1]);
                    multiply_add(scores[band].parts[2 * pair + 1], query[band], key[2], key[3]);
                }
            }
        }

        await_copies();
        __syncthreads();
        if (first + PAGE_TOKENS < tile.to) fetch_keys(first + PAGE_TOKENS);

#pragma unroll
        for (int band = 0; band < BANDS; ++band) {
            bands[band].steer(scores[band], job, first, [&](int view) { return job.factors.line(view) + first; });
            bands[band].weigh(scores[band], tile, first);
            bands[band].rescale();
        }

#pragma unroll
        for (int step = 0; step < PAGE_TOKENS / 16; ++step) {
            unsigned weight[BANDS][4], value[4];
#pragma unroll
            for (int band = 0; band < BANDS; ++band) scores[band].pack(step, weight[band]);
#pragma unroll
            for (int pair = 0; pair < SIZE / 16; ++pair) {
                load_matrices_transposed(value, chunk_address(values, lane % 16, 2 * pair + lane / 16) + step * 16 * PANEL_ROW_BYTES);
#pragma unroll
                for (int band = 0; band < BANDS; ++band) {
                    multiply_add(bands[band].sums.parts[2 * pair], weight[band], value[0], value[1]);
                    multiply_add(bands[band].sums.parts[2 * pair + 1], weight[band], value[2], value[3]);
                }
            }
        }
    }
#pragma unroll
    for (int band = 0; band < BANDS; ++band) bands[band].write(tile, warp_line + band * 16);
}

}  // namespace ampere

#define AMPERE_KERNEL(name, SIZE, WARPS, BANDS)                                                      \
    extern "C" __global__ void __launch_bounds__(WARPS * WARP) name(Attention job, Paged cache) {    \
        ampere::attend<SIZE, WARPS, BANDS>(job, cache);                                              \
    }

AMPERE_KERNEL(prefill_attention_64, 64, 4, 2)
AMPERE_KERNEL(prefill_attention_128, 128, 4, 2)
AMPERE_KERNEL(decode_attention_64, 64, 1, 1)
AMPERE_KERNEL(decode_attention_128, 128, 1, 1)
