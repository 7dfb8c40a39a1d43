// The sm_90a instructions behind attention: bulk copies, the barriers that count them, and products that a group of
// four warps starts and later waits for.
#pragma once
#include "ptx.cuh"

// A phase ends once enough threads have arrived and the bytes they announced have landed.
struct Barrier {
    unsigned long long state;

    __device__ void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

    __device__ void await(int phase) {
        asm volatile("{\n.reg .pred ended;\nagain: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n@!ended bra again;\n}" ::"r"(shared_address(this)), "r"(phase & 1)
                     : "memory");
    }

    // Starts a copy that the current phase waits for.
    __device__ void copy(void* shared, const void* global, int bytes) {
        asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %3;\n"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::"r"(shared_address(this)),
                     "r"(shared_address(shared)), "l"(global), "r"(bytes)
                     : "memory");
    }
};

// Lets bulk copies and products see this thread's earlier writes to shared memory.
__device__ inline void publish_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Hardware barrier `id` opens when THREADS threads have either waited at it or passed it.
template <int THREADS> __device__ void wait_at(int id) { asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory"); }
template <int THREADS> __device__ void pass(int id) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(THREADS) : "memory"); }

template <int COUNT> __device__ void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> __device__ void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Names a sheet in shared memory, laid out by `chunk_index`, as the right side of a product. Adding a chunk's index moves it.
template <int ROWS> __device__ unsigned long long describe(const uint4* sheet) {
    constexpr unsigned long long NEXT_PANEL = ROWS * PANEL_CHUNKS, NEXT_EIGHT_ROWS = 8 * PANEL_CHUNKS, PERMUTED_IN_128_BYTES = 1;
    return shared_address(sheet) % (1 << 18) / sizeof(uint4) | NEXT_PANEL << 16 | NEXT_EIGHT_ROWS << 32 | PERMUTED_IN_128_BYTES << 62;
}

// Keeps the compiler from moving work on registers across the start or end of a product that uses them.
template <int COUNT> __device__ void pin(float (&sums)[COUNT][4]) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

template <int COUNT> __device__ void pin(unsigned (&left)[COUNT][4]) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) asm volatile("" : "+r"(left[i / 4][i % 4])::"memory");
}

#define SUMS_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_64(i) SUMS_8(i), SUMS_8(i + 1), SUMS_8(i + 2), SUMS_8(i + 3), SUMS_8(i + 4), SUMS_8(i + 5), SUMS_8(i + 6), SUMS_8(i + 7)
#define FIRST_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NEXT_32 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FACTORS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)), "n"(int(BY_ROWS))

// Starts sums (64 x 8 COUNT) = a (64x16) * b, plus the old sums if `add`. b is a sheet's 16 rows if BY_ROWS, or else its
// 16 columns, transposed.
template <bool BY_ROWS, int COUNT> __device__ void start_step(float (&sums)[COUNT][4], const unsigned (&a)[4], unsigned long long b, bool add) {
    if constexpr (COUNT == 8) {
        asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %37, 0;\n"
                     "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" FIRST_32 "}, {%32, %33, %34, %35}, %36, add, 1, 1, %38;\n}"
                     : SUMS_64(0) : FACTORS);
    } else {
        asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %69, 0;\n"
                     "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" FIRST_32 ", " NEXT_32 "}, {%64, %65, %66, %67}, %68, add, 1, 1, %70;\n}"
                     : SUMS_64(0), SUMS_64(8) : FACTORS);
    }
}

// Starts sums += left * sheet if BY_ROWS, or else sums = left * sheet transposed.
template <bool BY_ROWS, int ROWS, int COUNT, int STEPS> __device__ void start_product(float (&sums)[COUNT][4], unsigned (&left)[STEPS][4], const uint4* sheet) {
    const unsigned long long right = describe<ROWS>(sheet);
    pin(sums), pin(left);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
        start_step<BY_ROWS>(sums, left[step], right + (BY_ROWS ? chunk_index<ROWS>(16 * step, 0) : chunk_index<ROWS>(0, 2 * step)), BY_ROWS || step > 0);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for the product that writes `sums`, given how many were started after it.
template <int LATER, int COUNT> __device__ void await_product(float (&sums)[COUNT][4]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
    pin(sums);
}
