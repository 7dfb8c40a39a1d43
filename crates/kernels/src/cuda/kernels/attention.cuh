// Paged, variable-length, grouped-query flash attention with the steering factors fused in: all of it but the two
// matrix products and the copies that feed them, which each generation of tensor cores does in its own way.
//
// A block takes one key head and a tile of one segment's *lines*: its rows, each repeated for the query heads of the
// group. When tiles are too few to fill the GPU, the context is split over blocks and `merge_splits` combines them.
#pragma once
#include "ptx.cuh"

struct Attention {
    const bf16* queries;
    bf16* output;
    // With several splits: [row][head][split][head size + 2], the sums followed by their maximum and total.
    float* partial;
    Factors factors;
    int group, window, splits;
    // The scores' scale, times log2(e).
    float scale;
};

// A block's share of the work: up to LINES lines, against KEYS keys at a time.
template <int LINES, int KEYS> struct Tile {
    const Attention& job;
    Segment segment;
    int kv_head, split, first_line, lines;
    // The first line's position, and the one after the last line's.
    int start, end;
    // The keys of this split.
    int from, to;

    __device__ Tile(const Attention& job, const Paged& cache) : job(job), segment(cache.segments.all[blockIdx.z / job.splits]) {
        kv_head = blockIdx.x, split = blockIdx.z % job.splits;
        // The last tiles see the most keys, so they start first.
        first_line = (gridDim.y - 1 - blockIdx.y) * LINES;
        lines = min(LINES, segment.rows * job.group - first_line);
        start = position(0), end = position(LINES) + 1;
        const int first = max(0, start + 1 - job.window) / KEYS, steps = (end + KEYS - 1) / KEYS - first;
        from = (first + steps * split / job.splits) * KEYS, to = (first + steps * (split + 1) / job.splits) * KEYS;
    }

    // Lines past the end repeat the last one, and are not written.
    __device__ int in_segment(int line) const { return first_line + min(line, lines - 1); }
    __device__ int position(int line) const { return segment.position + in_segment(line) / job.group; }

    // Among all heads of all rows.
    __device__ size_t head_index(int line) const {
        const size_t row = segment.first_row + in_segment(line) / job.group;
        return (row * gridDim.x + kv_head) * job.group + in_segment(line) % job.group;
    }

    __device__ bool hides_some(int first) const { return first + KEYS - 1 > start || end - 1 - first >= job.window; }
};

// A thread's part of a matrix of 16 lines, as tensor cores hold sums: in each eight columns, two of each of two lines.
template <int COLUMNS> struct Fragment {
    static constexpr int PER_LINE = COLUMNS / 4;
    float parts[COLUMNS / 8][4];

    __device__ float& operator()(int own, int index) { return parts[index / 2][own * 2 + index % 2]; }
    static __device__ int line(int own) { return own * 8 + threadIdx.x % WARP / 4; }
    static __device__ int column(int index) { return index / 2 * 8 + threadIdx.x % 4 * 2 + index % 2; }

    // Sixteen columns, as the left side of a product.
    __device__ void pack(int step, unsigned (&to)[4]) {
#pragma unroll
        for (int part = 0; part < 4; ++part) {
            const int index = 4 * step + part / 2 * 2;
            to[part] = pack_pair((*this)(part % 2, index), (*this)(part % 2, index + 1));
        }
    }
};

// The running softmax of a warp's 16 lines.
template <int SIZE> struct OnlineSoftmax {
    Fragment<SIZE> sums = {};
    float largest[2] = {LOWEST, LOWEST}, total[2] = {}, shrink[2], floors[2];
    int positions[2], views[2];

    template <typename Tile> __device__ void begin(const Tile& tile, int first_line) {
#pragma unroll
        for (int own = 0; own < 2; ++own) {
            positions[own] = tile.position(first_line + sums.line(own));
            views[own] = tile.job.factors.view(positions[own]);
            floors[own] = views[own] ? tile.job.factors.line(FLOOR)[positions[own]] : 0;
        }
    }

    // Applies the factors to the scores of the keys from `first`. `seen(view)` points at their part of a view.
    template <int KEYS, typename Seen> __device__ void steer(Fragment<KEYS>& scores, const Attention& job, int first, Seen seen) {
        const float unscale = __fdividef(M_LOG2E, job.scale);
#pragma unroll
        for (int own = 0; own < 2; ++own) {
            // Keys past the table are past this line too.
            if (!views[own] || first >= job.factors.width) continue;
            const float* view = seen(views[own]);
            const auto apply = [&](bool logarithms) {
#pragma unroll
                for (int index = 0; index < scores.PER_LINE; index += 2) {
                    const float2 pair = *reinterpret_cast<const float2*>(view + scores.column(index));
                    scores(own, index) = ::steer(scores(own, index), fmaxf(pair.x, floors[own]), logarithms, unscale);
                    scores(own, index + 1) = ::steer(scores(own, index + 1), fmaxf(pair.y, floors[own]), logarithms, unscale);
                }
            };
            // One branch, and not one for each score.
            job.factors.logarithms ? apply(true) : apply(false);
        }
    }

    // Turns scores into weights. Steering must come first, as 0 times minus infinity is NaN.
    template <int LINES, int KEYS> __device__ void weigh(Fragment<KEYS>& scores, const Tile<LINES, KEYS>& tile, int first) {
        if (tile.hides_some(first)) {
#pragma unroll
            for (int at = 0; at < 2 * scores.PER_LINE; ++at) {
                const unsigned behind = positions[at % 2] - first - scores.column(at / 2);
                if (behind >= unsigned(tile.job.window)) scores(at % 2, at / 2) = -INFINITY;
            }
        }
#pragma unroll
        for (int own = 0; own < 2; ++own) {
            float top = scores(own, 0);
#pragma unroll
            for (int index = 1; index < scores.PER_LINE; ++index) top = fmaxf(top, scores(own, index));
            top = fmaxf(largest[own], warp_reduce<4>(top, [](float a, float b) { return fmaxf(a, b); }) * tile.job.scale);
            shrink[own] = fast_exp2(largest[own] - top);
            largest[own] = top;
            total[own] *= shrink[own];
#pragma unroll
            for (int index = 0; index < scores.PER_LINE; ++index) {
                total[own] += scores(own, index) = fast_exp2(fmaf(scores(own, index), tile.job.scale, -top));
            }
        }
    }

    // Brings the sums to the scale of the latest weights, before those are used.
    __device__ void rescale() {
#pragma unroll
        for (int at = 0; at < 2 * sums.PER_LINE; ++at) sums(at % 2, at / 2) *= shrink[at % 2];
    }

    template <typename Tile> __device__ void write(const Tile& tile, int first_line) {
        const Attention& job = tile.job;
#pragma unroll
        for (int own = 0; own < 2; ++own) {
            const int line = first_line + sums.line(own);
            const float whole = warp_reduce<4>(total[own], Sum()), scale = 1 / whole;
            if (line >= tile.lines) continue;
            if (job.splits == 1) {
                unsigned* pairs = reinterpret_cast<unsigned*>(job.output + tile.head_index(line) * SIZE + sums.column(0));
#pragma unroll
                for (int index = 0; index < sums.PER_LINE; index += 2) {
                    pairs[index * 2] = pack_pair(sums(own, index) * scale, sums(own, index + 1) * scale);
                }
            } else {
                float* partial = job.partial + (tile.head_index(line) * job.splits + tile.split) * (SIZE + 2);
#pragma unroll
                for (int index = 0; index < sums.PER_LINE; index += 2) {
                    *reinterpret_cast<float2*>(partial + sums.column(index)) = make_float2(sums(own, index), sums(own, index + 1));
                }
                if (sums.column(0) == 0) *reinterpret_cast<float2*>(partial + SIZE) = make_float2(largest[own], whole);
            }
        }
    }
};

// One block for each row and head, one thread for each dimension.
extern "C" __global__ void merge_splits(Attention job) {
    wait_for_grid_dependency();
    const int size = blockDim.x, stride = size + 2;
    const float* partial = job.partial + size_t(blockIdx.x) * job.splits * stride;
    float largest = LOWEST, sum = 0, total = 0;
    for (int split = threadIdx.x % WARP; split < job.splits; split += WARP) largest = fmaxf(largest, partial[split * stride + size]);
    largest = warp_reduce(largest, Max());
#pragma unroll 16
    for (int split = 0; split < job.splits; ++split, partial += stride) {
        const float weight = fast_exp2(partial[size] - largest);
        sum += weight * partial[threadIdx.x];
        total += weight * partial[size + 1];
    }
    job.output[size_t(blockIdx.x) * size + threadIdx.x] = __float2bfloat16(sum / total);
}
