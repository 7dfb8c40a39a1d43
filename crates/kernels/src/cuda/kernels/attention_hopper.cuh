// Prefill attention on `wgmma`, for sm_90a, after FlashAttention-3 (Shah et al., 2024).
//
// One warp copies keys, factors and values into rings in shared memory. Two groups of four warps take 64 lines each,
// and take turns at the tensor cores, so that one's softmax runs during the other's products.
#pragma once
#include "attention.cuh"
#include "ptx_hopper.cuh"

namespace hopper {

constexpr int LINES = 128, KEYS = 128, STAGES = 3, GROUP = 4 * WARP, WORKERS = 2 * GROUP, VIEWS = 3;

// The barriers of a ring, in which step n uses stage n % STAGES.
struct Ring {
    Barrier filled[STAGES], freed[STAGES];

    __device__ Barrier& claim(unsigned step) {
        if (step >= STAGES) freed[step % STAGES].await(step / STAGES - 1);
        return filled[step % STAGES];
    }

    __device__ void await(unsigned step) { filled[step % STAGES].await(step / STAGES); }

    __device__ void release(unsigned step) {
        __syncwarp();
        if (threadIdx.x % WARP == 0) freed[step % STAGES].arrive();
    }
};

// `tiling.rs` knows its size.
template <int SIZE> struct Shared {
    uint4 keys[STAGES][KEYS * SIZE / Chunk::SIZE], values[STAGES][KEYS * SIZE / Chunk::SIZE];
    // They travel with the keys.
    float views[STAGES][VIEWS][KEYS];
    Ring key_ring, value_ring;
};

// Each of the warp's first lanes copies one panel of one page, and the last three a view each.
template <int SIZE> __device__ void fetch(const Tile<LINES, KEYS>& tile, const Paged& cache, Shared<SIZE>& shared) {
    constexpr int PAGES = KEYS / PAGE_TOKENS, PANELS = SIZE / Chunk::SIZE / PANEL_CHUNKS;
    const int lane = threadIdx.x % WARP, row = lane % PAGES * PAGE_TOKENS, chunk = lane / PAGES * PANEL_CHUNKS;
    const int view = lane - (WARP - VIEWS), stored = tile.segment.position + tile.segment.rows;
    unsigned step = 0;
    for (int first = tile.from; first < tile.to; first += KEYS, ++step) {
        const int stage = step % STAGES, tokens = lane < PAGES * PANELS ? min(PAGE_TOKENS, stored - first - row) : 0;
        const uint4* keys = tokens > 0 ? cache.keys(tile.segment.table, first + row, tile.kv_head) + chunk_index(0, chunk) : nullptr;
        const auto copy = [&](Barrier& filled, uint4* to, int sheet) {
            if (tokens > 0) filled.copy(to + chunk_index<KEYS>(row, chunk), keys + sheet * cache.sheet_chunks(), tokens * PANEL_ROW_BYTES);
            __syncwarp();
            if (lane == 0) filled.arrive();
        };

        Barrier& keys_filled = shared.key_ring.claim(step);
        if (view >= 0 && first < tile.job.factors.width) {
            keys_filled.copy(shared.views[stage][view], tile.job.factors.line(FROM_QUESTION + view) + first, KEYS * sizeof(float));
        }
        copy(keys_filled, shared.keys[stage], 0);

        Barrier& values_filled = shared.value_ring.claim(step);
        // What is left in the stage may be NaN. That of keys is masked, but a weight of 0 would not cancel that of values.
        if (stored - first < KEYS) {
            for (int index = (stored - first) * PANEL_CHUNKS + lane; index < KEYS * PANEL_CHUNKS; index += WARP) {
                for (int panel = 0; panel < PANELS; ++panel) shared.values[stage][panel * KEYS * PANEL_CHUNKS + index] = uint4();
            }
            publish_writes();
        }
        copy(values_filled, shared.values[stage], 1);
    }
}

// A step's scores are computed along with the last step's weighted values, and weighed while those finish.
template <int SIZE> __device__ void work(const Tile<LINES, KEYS>& tile, Shared<SIZE>& shared) {
    const int first_line = threadIdx.x / WARP * 16, group = __shfl_sync(ALL_LANES, threadIdx.x / GROUP, 0);
    const int own_turn = 1 + group, other_turn = 2 - group;
    const unsigned steps = (tile.to - tile.from) / KEYS;
    OnlineSoftmax<SIZE> band;
    Fragment<KEYS> scores;
    unsigned queries[SIZE / 16][4], weights[KEYS / 16][4];
#pragma unroll
    for (int own = 0; own < 2; ++own) {
        const bf16* line = tile.job.queries + tile.head_index(first_line + scores.line(own)) * SIZE + scores.column(0);
#pragma unroll
        for (int chunk = 0; chunk < SIZE / 8; ++chunk) queries[chunk / 2][chunk % 2 * 2 + own] = *reinterpret_cast<const unsigned*>(line + chunk * 8);
    }
    band.begin(tile, first_line);

    const auto start_scores = [&](unsigned step) { start_product<false, KEYS>(scores.parts, queries, shared.keys[step % STAGES]); };
    const auto start_sums = [&](unsigned step) {
        shared.value_ring.await(step);
        start_product<true, KEYS>(band.sums.parts, weights, shared.values[step % STAGES]);
    };
    const auto weigh = [&](unsigned step) {
        const int first = tile.from + step * KEYS;
        band.steer(scores, tile.job, first, [&](int view) { return shared.views[step % STAGES][view - FROM_QUESTION]; });
        shared.key_ring.release(step);
        band.weigh(scores, tile, first);
        // A loop here also stops the assembler from waiting for the sums before the softmax, when it should overlap them.
        pin(scores.parts);
        if (step + 1 < steps) shared.key_ring.await(step + 1);
    };
    const auto pack = [&] {
#pragma unroll
        for (int step = 0; step < KEYS / 16; ++step) scores.pack(step, weights[step]);
    };

    if (steps > 0) {
        shared.key_ring.await(0);
        start_scores(0);
        await_product<0>(scores.parts);
        weigh(0);
        pack();
        if (group == 1 && steps > 1) pass<WORKERS>(other_turn);
        for (unsigned step = 1; step < steps; ++step) {
            wait_at<WORKERS>(own_turn);
            start_scores(step);
            start_sums(step - 1);
            if (group == 0 || step + 1 < steps) pass<WORKERS>(other_turn);
            await_product<1>(scores.parts);
            weigh(step);
            await_product<0>(band.sums.parts);
            shared.value_ring.release(step - 1);
            pack();
            band.rescale();
        }
        start_sums(steps - 1);
        await_product<0>(band.sums.parts);
    }
    band.write(tile, first_line);
}

template <int SIZE> __device__ void attend(const Attention& job, const Paged& cache) {
    auto& shared = *reinterpret_cast<Shared<SIZE>*>(dynamic_shared_memory);
    const Tile<LINES, KEYS> tile(job, cache);
    if (tile.lines <= 0) return;
    if (threadIdx.x < 2 * STAGES) {
        Ring& ring = threadIdx.x < STAGES ? shared.key_ring : shared.value_ring;
        ring.filled[threadIdx.x % STAGES].init(1);
        ring.freed[threadIdx.x % STAGES].init(WORKERS / WARP);
        publish_writes();
    }
    __syncthreads();
    // Registers change hands by whole groups, so the copying warp comes with three that do nothing.
    if (threadIdx.x >= WORKERS) {
        lower_registers<40>();
        if (threadIdx.x < WORKERS + WARP) fetch(tile, cache, shared);
    } else {
        raise_registers<232>();
        work(tile, shared);
    }
}

}  // namespace hopper

#define HOPPER_KERNEL(name, SIZE)                                                                                          \
    extern "C" __global__ void __launch_bounds__(hopper::WORKERS + hopper::GROUP, 1) name(Attention job, Paged cache) {    \
        hopper::attend<SIZE>(job, cache);                                                                                  \
    }

HOPPER_KERNEL(attend_hopper_64, 64)
HOPPER_KERNEL(attend_hopper_128, 128)
