//! A shared library that replaces the CUDA driver and cuBLAS, and interprets kernels from their PTX.
//!
//! A launch fails, with the cause on stderr, on an out-of-bounds or misaligned access, a data race in shared memory,
//! a deadlock or an unsupported instruction. Uninitialised memory reads as NaN. Blocks and launches run one at a time,
//! so races in global memory are not detected. Neither are missing proxy fences.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `EMULATOR_PTX` | The PTX file that replaces the binary's fatbin. Its `.target` sets the compute capability |
//! | `EMULATOR_MULTIPROCESSORS` | The multiprocessor count; 132 by default, as on an H100 |
//! | `EMULATOR_DRIVER_VERSION` | What `cuDriverGetVersion` returns; 13000 by default |
//! | `EMULATOR_TRACE` | A file to which the name of each launched kernel is appended |
//! | `EMULATOR_OUT_OF_MEMORY` | A path. Allocations fail while it exists |

mod block;
mod compiler;
mod cublas;
mod driver;
mod global_memory;
mod instructions;
mod parser;
mod shared_memory;
mod warp;
