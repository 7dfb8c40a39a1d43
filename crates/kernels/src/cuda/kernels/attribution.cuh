// `Backend::attribute` for all rows, layers and heads of a step. The scores are never stored: each span of columns is
// reduced to the log-sum-exp of its scores.
#pragma once
#include "common.cuh"

// Some columns that one row attends to.
struct AttributedSpan {
    // `table` is where the sequence's pages start in `Paged::tables`.
    int row, position, table, start, end;
};

// A row's spans: its sentences, followed by pieces that cover each of its columns once.
struct AttributedRow {
    int first_span, sentence_count, span_count;
};

struct AttributedLayer {
    int index, window;
};

// The grid is (spans, layers, key heads), of one warp each. `queries` is [row][layer], and `sums` [layer][head][span].
extern "C" __global__ void span_log_sums(const AttributedSpan* spans, const AttributedLayer* layers, const uint4* const* queries,
                                         float* sums, int group, float scale, Paged cache) {
    const AttributedSpan span = spans[blockIdx.x];
    const int chunks = cache.head_size / Chunk::SIZE, start = max(span.start, span.position + 1 - layers[blockIdx.y].window);
    cache.layer = layers[blockIdx.y].index;
    for (int head = blockIdx.z * group; head < (blockIdx.z + 1) * group; ++head) {
        const uint4* query = queries[span.row * gridDim.y + blockIdx.y] + head * chunks;
        float largest = LOWEST, total = 0;
        for (int column = start + threadIdx.x; column < span.end; column += WARP) {
            const uint4* keys = cache.keys(span.table, column, blockIdx.z);
            float score = 0;
            for (int chunk = 0; chunk < chunks; ++chunk) {
                score += Chunk(keys[chunk_index(column % PAGE_TOKENS, chunk)]).dot(Chunk(__ldg(query + chunk))) * scale;
            }
            const float top = fmaxf(largest, score);
            total = total * expf(largest - top) + expf(score - top);
            largest = top;
        }
        const float top = warp_reduce(largest, Max());
        total = warp_reduce(total * expf(largest - top), Sum());
        // An empty span gives minus infinity.
        if (threadIdx.x == 0) sums[(size_t(blockIdx.y) * gridDim.z * group + head) * gridDim.x + blockIdx.x] = top + logf(total);
    }
}

// In place, turns the sentences' sums into squared shares, divided by the number of lines that `sum_rows` will add.
// The grid is (rows, layers times heads), of one warp each.
extern "C" __global__ void square_shares(const AttributedRow* rows, float* sums, int span_count) {
    const AttributedRow row = rows[blockIdx.x];
    sums += size_t(blockIdx.y) * span_count + row.first_span;
    float largest = LOWEST, total = 0;
    for (int i = row.sentence_count + threadIdx.x; i < row.span_count; i += WARP) largest = fmaxf(largest, sums[i]);
    largest = warp_reduce(largest, Max());
    for (int i = row.sentence_count + threadIdx.x; i < row.span_count; i += WARP) total += expf(sums[i] - largest);
    total = warp_reduce(total, Sum());
    for (int i = threadIdx.x; i < row.sentence_count; i += WARP) {
        const float share = expf(sums[i] - largest) / total;
        sums[i] = share * share / gridDim.y;
    }
}
