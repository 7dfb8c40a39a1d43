//! Loads the NVIDIA driver on first use, so that a CUDA build also starts on a host without one.
//!
//! candle links cudarc against `libcuda`. With the functions that it calls defined here, the linker drops that
//! dependency.

use std::sync::{LazyLock, OnceLock};

use candle_core::cuda::cudarc::driver::sys::{CUDA_VERSION, CUresult};
use candle_core::{Result, bail};
use libloading::Library;

const LIBRARY_NAME: &str = "libcuda.so.1";

// SAFETY: the driver's initialisers have no preconditions.
static DRIVER: LazyLock<Option<Library>> = LazyLock::new(|| unsafe { Library::new(LIBRARY_NAME) }.ok());

pub fn check_driver() -> Result<()> {
    let required = format!("CUDA {}.{}", CUDA_VERSION / 1000, CUDA_VERSION % 1000 / 10);
    if DRIVER.is_none() {
        bail!("no NVIDIA driver is installed ({LIBRARY_NAME} cannot be loaded); this build needs one for {required}");
    }
    let mut version = 0u32;
    // SAFETY: it writes one 32-bit integer.
    unsafe { cuDriverGetVersion((&raw mut version).expose_provenance()) };
    if version / 1000 < CUDA_VERSION / 1000 {
        bail!(
            "the NVIDIA driver supports CUDA {}.{}, and this build needs {required}",
            version / 1000,
            version % 1000 / 10
        );
    }
    Ok(())
}

/// Every parameter is an integer or a pointer, which the 64-bit C ABIs pass in one word.
macro_rules! forward {
    ($($name:ident($($parameter:ident)*))+) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameter: usize),*) -> CUresult {
            type Function = unsafe extern "C" fn($($parameter: usize),*) -> CUresult;
            static FUNCTION: OnceLock<Option<Function>> = OnceLock::new();
            // SAFETY: the signature is the driver's, which is never unloaded, and the caller vouches for the arguments.
            unsafe {
                let function = FUNCTION.get_or_init(|| Some(*DRIVER.as_ref()?.get(stringify!($name).as_bytes()).ok()?));
                function.map_or(CUresult::CUDA_ERROR_NOT_INITIALIZED, |function| function($($parameter),*))
            }
        }
    )+};
}

forward! {
    cuCtxDestroy_v2(context)
    cuCtxGetCurrent(context)
    cuCtxSetCurrent(context)
    cuCtxSynchronize()
    cuDeviceGet(device ordinal)
    cuDeviceGetAttribute(value attribute device)
    cuDeviceGetCount(count)
    cuDeviceGetDefaultMemPool(pool device)
    cuDeviceGetName(name length device)
    cuDevicePrimaryCtxRelease_v2(device)
    cuDevicePrimaryCtxRetain(context device)
    cuDriverGetVersion(version)
    cuEventCreate(event flags)
    cuEventDestroy_v2(event)
    cuEventRecord(event stream)
    cuFuncSetAttribute(function attribute value)
    cuGetErrorString(error message)
    cuInit(flags)
    cuLaunchKernel(function grid_x grid_y grid_z block_x block_y block_z shared_size stream arguments extra)
    cuLaunchKernelEx(config function arguments extra)
    cuMemAllocAsync(address size stream)
    cuMemAlloc_v2(address size)
    cuMemFreeAsync(address stream)
    cuMemFree_v2(address)
    cuMemGetInfo_v2(free total)
    cuMemPoolSetAttribute(pool attribute value)
    cuMemcpyDtoDAsync_v2(destination source size stream)
    cuMemcpyDtoHAsync_v2(destination source size stream)
    cuMemcpyHtoDAsync_v2(destination source size stream)
    cuMemcpyPeerAsync(destination destination_context source source_context size stream)
    cuMemsetD8Async(address value size stream)
    cuModuleGetFunction(function module name)
    cuModuleLoad(module path)
    cuModuleLoadData(module image)
    cuModuleUnload(module)
    cuStreamCreate(stream flags)
    cuStreamDestroy_v2(stream)
    cuStreamIsCapturing(stream status)
    cuStreamSynchronize(stream)
    cuStreamWaitEvent(stream event flags)
}
