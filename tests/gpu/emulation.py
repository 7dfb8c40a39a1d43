"""Runs the CUDA build on the emulator in `emulator/`, which needs no GPU.

python3 tests/gpu/emulation.py target/cuda/release/dsas serve --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TOOLCHAIN = ROOT / "tests/gpu/toolchain"
KERNEL_SOURCES = ROOT / "crates/kernels/src/cuda/kernels"
BUILD_DIRECTORY = ROOT / "target/emulator"
CUDA_LIBRARIES = ROOT / "target/cuda-toolchain/lib"


def compile_ptx(source_directory: Path, architecture: str, output_path: Path) -> Path:
    flags = ["-ptx", "-O3", "-std=c++17", f"-arch={architecture}"]
    subprocess.run([TOOLCHAIN, "nvcc", *flags, source_directory / "all.cu", "-o", output_path], check=True)
    return output_path


def build_emulator() -> dict[str, str]:
    """Returns the environment variables that make a process load it."""
    manifest = ROOT / "tests/gpu/emulator/Cargo.toml"
    flags = ["--quiet", "--locked", "--release", "--manifest-path", str(manifest), "--target-dir", str(BUILD_DIRECTORY)]
    subprocess.run(["cargo", "build", *flags], check=True, env=os.environ | {"RUSTFLAGS": "-C target-cpu=native"})
    driver = BUILD_DIRECTORY / "libcuda.so.1"
    driver.unlink(missing_ok=True)
    driver.symlink_to("release/libcuda_emulator.so")
    # Preloading it also replaces the functions of cuBLAS and cuRAND that it defines.
    return {"LD_PRELOAD": str(driver), "LD_LIBRARY_PATH": f"{BUILD_DIRECTORY}:{CUDA_LIBRARIES}"}


if __name__ == "__main__":
    variables = build_emulator()
    variables["EMULATOR_PTX"] = str(compile_ptx(KERNEL_SOURCES, "sm_90a", BUILD_DIRECTORY / "kernels.ptx"))
    os.execve(sys.argv[1], sys.argv[1:], os.environ | variables)
