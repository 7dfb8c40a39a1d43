//! The one cuBLAS product that the backend uses, and the handles that candle creates with a device.

// The names and the safety requirements are those of the C API.
#![allow(non_snake_case, clippy::missing_safety_doc)]

use crate::driver::{Handle, Status, export, with_device};
use crate::instructions::{decode_bf16, encode_bf16};

const CUBLAS_OP_N: u32 = 0;
const CUBLAS_OP_T: u32 = 1;
const CUDA_R_32F: u32 = 0;
const CUDA_R_16BF: u32 = 14;

export! {
    device;
    fn cublasCreate_v2(handle: &mut Handle) { *handle = 1 }
    fn cublasSetStream_v2() {}
    fn cublasDestroy_v2() {}
    fn curandCreateGenerator(handle: &mut Handle) { *handle = 1 }
    fn curandSetPseudoRandomGeneratorSeed() {}
    fn curandSetStream() {}
    fn curandDestroyGenerator() {}

    // Column-major C (m x n) = alpha * A^T * B + beta * C.
    fn cublasGemmEx(
        handle: Handle, a_operation: u32, b_operation: u32, m: u32, n: u32, k: u32, alpha: &f32,
        a: u64, a_type: u32, a_stride: u32, b: u64, b_type: u32, b_stride: u32, beta: &f32,
        c: u64, c_type: u32, c_stride: u32
    ) {
        let expected = [CUBLAS_OP_T, CUBLAS_OP_N, CUDA_R_16BF, CUDA_R_16BF, k, k, m];
        assert!([a_operation, b_operation, a_type, b_type, a_stride, b_stride, c_stride] == expected, "unsupported GEMM");
        let [m, n, k] = [m, n, k].map(|size| size as usize);
        let b_columns = decode_values(device.memory.get_bytes(b, 2 * k * n));
        let mut products = vec![0.0; m * n];
        for (row, a_column) in device.memory.get_bytes(a, 2 * k * m).chunks(2 * k).enumerate() {
            let a_column = decode_values(a_column);
            for (column, b_column) in b_columns.chunks(k).enumerate() {
                products[column * m + row] = alpha * compute_dot_product(&a_column, b_column);
            }
        }
        let element_size = if c_type == CUDA_R_32F { 4 } else { 2 };
        for (bytes, product) in device.memory.get_bytes(c, element_size * m * n).chunks_mut(element_size).zip(products) {
            if c_type == CUDA_R_32F && *beta != 0.0 {
                let sum = product + beta * f32::from_le_bytes(bytes.try_into().unwrap());
                bytes.copy_from_slice(&sum.to_le_bytes());
            } else {
                assert!(c_type == CUDA_R_16BF && *beta == 0.0, "unsupported GEMM output");
                bytes.copy_from_slice(&encode_bf16(product).to_le_bytes());
            }
        }
    }
}

fn decode_values(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&pair| decode_bf16(u16::from_le_bytes(pair))).collect()
}

fn compute_dot_product(a: &[f32], b: &[f32]) -> f32 {
    // Independent partial sums let the loop vectorise.
    let mut sums = [0.0; 32];
    let (a_chunks, a_rest) = a.as_chunks::<32>();
    let (b_chunks, b_rest) = b.as_chunks::<32>();
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    a_rest.iter().zip(b_rest).map(|(a, b)| a * b).chain(sums).sum()
}
