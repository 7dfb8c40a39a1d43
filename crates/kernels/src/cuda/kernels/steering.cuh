// Flows, gates, factors and weights, so that steering never waits for the host. The `dsas-method` crate is the
// definition, and the start-up check holds these kernels to it.
#pragma once
#include "common.cuh"

struct Span {
    int start, end;
};

struct Spans {
    const Span* paragraphs;
    int count, length;
    Span question;
};

// The question's queries and Q times the target's, summed over a group. A block a key head, a thread a dimension.
extern "C" __global__ void pool_queries(const bf16* queries, float* pooled, int asked, int group, float scale) {
    float sum = 0;
#pragma unroll 4
    for (int row = 0; row <= asked; ++row) {
        const bf16* heads = queries + (size_t(row) * gridDim.x + blockIdx.x) * group * blockDim.x + threadIdx.x;
        for (int head = 0; head < group; ++head) sum += __bfloat162float(heads[head * blockDim.x]) * (row < asked ? 1 : asked);
    }
    pooled[blockIdx.x * blockDim.x + threadIdx.x] = sum * scale;
}

// A warp a column.
extern "C" __global__ void column_sums(const float* pooled, float* sums, int columns, Paged cache) {
    const int column = (blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    if (column >= columns) return;
    const int chunks = cache.head_size / Chunk::SIZE;
    float sum = 0;
    for (int i = threadIdx.x % WARP; i < cache.kv_heads * chunks; i += WARP) {
        const uint4* keys = cache.keys(cache.segments.all[0].table, column, i / chunks);
        sum += Chunk(keys[chunk_index(column % PAGE_TOKENS, i % chunks)]).dot(Chunk(pooled + i * Chunk::SIZE));
    }
    sum = warp_reduce(sum, Sum());
    if (threadIdx.x % WARP == 0) sums[column] = sum;
}

// Bits that order as the floats do.
__device__ inline unsigned ordered(float value) {
    const unsigned bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

// One warp's sum of the `kept` largest values in a span. It finds the least of them a bit at a time, so nothing is sorted.
__device__ inline double top_sum(const float* sums, Span span, int kept) {
    if (kept == 0) return 0;
    const int start = span.start + threadIdx.x;
    unsigned threshold = 0;
    for (unsigned bit = 1u << 31; bit; bit >>= 1) {
        int count = 0;
        for (int i = start; i < span.end; i += WARP) count += ordered(sums[i]) >= (threshold | bit);
        if (warp_reduce(count, Sum()) >= kept) threshold |= bit;
    }
    const double least = __uint_as_float(threshold >> 31 ? threshold ^ 1u << 31 : ~threshold);
    double excess = 0;
    for (int i = start; i < span.end; i += WARP) excess += fmax(sums[i] - least, 0.0);
    return least * kept + warp_reduce(excess, Sum());
}

// A block of one warp for each paragraph.
extern "C" __global__ void flows(const float* sums, double* flows, Spans spans, int top_k) {
    const Span span = spans.paragraphs[blockIdx.x];
    const int kept = min(top_k, span.end - span.start);
    const double sum = top_sum(sums, span, kept);
    if (threadIdx.x == 0) flows[blockIdx.x] = sum / kept;
}

// The grid is (spans, lines), of one warp each.
extern "C" __global__ void pool(const float* weights, float* pooled, int columns, const Span* spans, int top_k) {
    const Span span = spans[blockIdx.x];
    const double sum = top_sum(weights + size_t(blockIdx.y) * columns, span, min(top_k, span.end - span.start));
    if (threadIdx.x == 0) pooled[size_t(blockIdx.y) * gridDim.x + blockIdx.x] = sum;
}

__device__ inline double centrality(Span span, double length) {
    const double spread = sqrt((length * length - 1) / 12), middle = (length - 1) / 2;
    const double first = (span.start - middle) / spread, last = (span.end - 1 - middle) / spread;
    if (span.end - span.start == 1) return exp(-first * first / 2) / sqrt(2 * M_PI);
    return (erf(last / M_SQRT2) - erf(first / M_SQRT2)) / 2 / (last - first);
}

// One block. `figures` holds the flows, and gets the gates after them.
extern "C" __global__ void gates(double* figures, double* mean_gate, Spans spans, double alpha, double beta) {
    const int count = spans.count;
    const double* flows = figures;
    double* gates = figures + count;
    // Each thread visits only its own paragraphs, so it reads no gate that another wrote.
    const auto over_paragraphs = [&](double start, auto op, auto value) {
        for (int m = threadIdx.x; m < count; m += blockDim.x) start = op(start, value(m));
        return block_reduce(start, op);
    };
    const double mean = over_paragraphs(0, Sum(), [&](int m) { return flows[m]; }) / count;
    const double deviation = sqrt(over_paragraphs(0, Sum(), [&](int m) { return (flows[m] - mean) * (flows[m] - mean); }) / (count - 1));
    const bool distinct = over_paragraphs(0, Max(), [&](int m) { return double(flows[m] != flows[0]); }) > 0;
    const bool gated = distinct && deviation > 0 && deviation < INFINITY;

    const double most = over_paragraphs(0, Max(), [&](int m) {
        int rank = 1;
        for (int other = 0; other < count; ++other) rank += flows[other] > flows[m] || (flows[other] == flows[m] && other < m);
        const double strength = rank <= count / 2 ? alpha * centrality(spans.paragraphs[m], spans.length) : 0;
        return gates[m] = (0.5 / (1 + exp((mean - flows[m]) / deviation)) + 0.5) * pow((count / 2.0 + 1) / rank, strength);
    });
    const double least = -over_paragraphs(-INFINITY, Max(), [&](int m) { return -gates[m]; });
    const double total = over_paragraphs(0, Sum(), [&](int m) {
        return gates[m] = gated ? fmin(1.0, (1 - beta) * (gates[m] - least) / (most - least) + beta) : 1.0;
    });
    if (threadIdx.x == 0) *mean_gate = total / count;
}

// A thread a position.
extern "C" __global__ void factors(const double* figures, const double* mean_gate, float* table, int width, Spans spans, int cgw, int ras) {
    const int position = blockIdx.x * blockDim.x + threadIdx.x;
    if (position >= width) return;
    int m = 0;
    for (int after = spans.count; m < after;) {
        const int middle = (m + after) / 2;
        if (spans.paragraphs[middle].end <= position) m = middle + 1;
        else after = middle;
    }
    const bool inside = m < spans.count && spans.paragraphs[m].start <= position;
    const bool key = inside && figures[spans.count + m] > *mean_gate, irrelevant = inside && !key;
    const bool asks = (spans.question.start <= position && position < spans.question.end) || position == spans.length - 1;
    const float gate = inside ? figures[spans.count + m] : 1;
    table += position;
    table[FLOOR * width] = irrelevant ? gate : 0;
    table[VIEW * width] = asks && cgw ? FROM_QUESTION : key && ras ? FROM_KEY : irrelevant && ras ? FROM_IRRELEVANT : 0;
    table[FROM_QUESTION * width] = gate;
    table[FROM_KEY * width] = irrelevant ? gate : 1;
    table[FROM_IRRELEVANT * width] = key ? 0 : 1;
}

// The masked scores of one short segment, as [row][head][column]. A thread holds one key, and the grid is
// (columns, key heads, shares of the rows).
extern "C" __global__ void score_rows(const uint4* queries, float* scores, int columns, int group, int window, float scale, Factors factors, Paged cache) {
    constexpr int MOST_CHUNKS = 128 / Chunk::SIZE;
    const int column = blockIdx.x * blockDim.x + threadIdx.x, chunks = cache.head_size / Chunk::SIZE;
    if (column >= columns) return;
    const Segment segment = cache.segments.all[0];
    const uint4* keys = cache.keys(segment.table, column, blockIdx.y);
    uint4 key[MOST_CHUNKS];
#pragma unroll
    for (int chunk = 0; chunk < MOST_CHUNKS; ++chunk) {
        if (chunk < chunks) key[chunk] = keys[chunk_index(column % PAGE_TOKENS, chunk)];
    }
    for (int row = blockIdx.z; row < segment.rows; row += gridDim.z) {
        const int position = segment.position + row, view = column < factors.width ? factors.view(position) : 0;
        const float factor = view ? fmaxf(factors.line(view)[column], factors.line(FLOOR)[position]) : 0;
        const bool visible = column <= position && position - column < window;
        const size_t first_head = (size_t(row) * gridDim.y + blockIdx.y) * group;
        for (size_t head = first_head; head < first_head + group; ++head) {
            float score = 0;
#pragma unroll
            for (int chunk = 0; chunk < MOST_CHUNKS; ++chunk) {
                if (chunk < chunks) score += Chunk(key[chunk]).dot(Chunk(queries[head * chunks + chunk])) * scale;
            }
            if (view) score = steer(score, factor, factors.logarithms, 1);
            scores[head * columns + column] = visible ? score : -INFINITY;
        }
    }
}

// In place, a block a line. Each thread visits only its own columns.
extern "C" __global__ void softmax_lines(float* scores, int columns) {
    scores += size_t(blockIdx.x) * columns;
    float largest = LOWEST, total = 0;
    for (int i = threadIdx.x; i < columns; i += blockDim.x) largest = fmaxf(largest, scores[i]);
    largest = block_reduce(largest, Max());
    for (int i = threadIdx.x; i < columns; i += blockDim.x) total += expf(scores[i] - largest);
    total = block_reduce(total, Sum());
    for (int i = threadIdx.x; i < columns; i += blockDim.x) scores[i] = expf(scores[i] - largest) / total;
}

// A thread a sum.
extern "C" __global__ void sum_rows(const float* values, float* sums, int width, int rows) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= width) return;
    float sum = 0;
    for (int row = 0; row < rows; ++row) sum += values[size_t(row) * width + index];
    sums[index] = sum;
}
