//! Compiles the CUDA kernels, when they are asked for. It needs nvcc but no GPU.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    println!("cargo::rerun-if-changed=src/cuda/kernels");
    let output = format!("{}/kernels.fatbin", env::var("OUT_DIR").expect("cargo sets it"));
    let status = Command::new("nvcc")
        .args([
            "-fatbin",
            "-O3",
            "-std=c++17",
            "-lineinfo",
            "--Werror=all-warnings",
            "src/cuda/kernels/all.cu",
            "-o",
            &output,
        ])
        // Machine code for Ampere and Ada, and for Hopper with its own instructions.
        .args(["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90a,code=sm_90a"])
        // Later GPUs compile this at start-up.
        .arg("-gencode=arch=compute_90,code=compute_90")
        .status()
        .expect("the cuda feature needs nvcc on PATH");
    assert!(status.success(), "nvcc failed");
}
