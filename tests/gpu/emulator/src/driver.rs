//! The driver API of one device. Every call completes before it returns, so streams and events need no state.

// The names and the safety requirements are those of the C API.
#![allow(non_snake_case, clippy::missing_safety_doc)]

use std::ffi::{CStr, c_char};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{LazyLock, Mutex};
use std::{env, fs, slice};

use crate::block::{Launch, run_grid};
use crate::compiler::{Kernel, compile_kernel};
use crate::global_memory::GlobalMemory;

pub type Status = u32;
pub type Handle = usize;

const SUCCESS: Status = 0;
const OUT_OF_MEMORY: Status = 2;
const LAUNCH_FAILED: Status = 719;
const MEMORY_SIZE: usize = 8 << 30;
const MAX_SHARED_SIZE: usize = 227 << 10;
const FATBIN_MAGIC: [u8; 4] = 0xba55ed50_u32.to_le_bytes();
const PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

pub struct Device {
    pub memory: GlobalMemory,
    /// PTX text. A handle is an index.
    modules: Vec<String>,
    kernels: Vec<Kernel>,
    /// As on hardware, every call fails after a fault.
    has_faulted: bool,
}

static DEVICE: LazyLock<Mutex<Device>> = LazyLock::new(|| {
    std::panic::set_hook(Box::new(|panic| eprintln!("emulator: {}", panic.payload_as_str().unwrap_or_default())));
    Mutex::new(Device { memory: GlobalMemory::new(), modules: Vec::new(), kernels: Vec::new(), has_faulted: false })
});

static PTX: LazyLock<String> =
    LazyLock::new(|| fs::read_to_string(env::var("EMULATOR_PTX").expect("EMULATOR_PTX is not set")).unwrap());

/// Runs `call`, in which a panic is a device fault.
pub fn with_device(call: impl FnOnce(&mut Device)) -> Status {
    let mut device = DEVICE.lock().unwrap();
    device.has_faulted = device.has_faulted || catch_unwind(AssertUnwindSafe(|| call(&mut device))).is_err();
    if device.has_faulted { LAUNCH_FAILED } else { SUCCESS }
}

fn get_attribute(attribute: u32) -> u32 {
    match attribute {
        // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        16 => env::var("EMULATOR_MULTIPROCESSORS").map_or(132, |count| count.parse().unwrap()),
        // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
        75 => 8 + u32::from(PTX.contains(".target sm_90a")),
        // CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        115 => 1,
        _ => 0,
    }
}

/// Exports C functions. Each body runs with the device locked.
macro_rules! export {
    ($device:ident; $(fn $name:ident($($parameter:ident: $type:ty),*) $body:block)+) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_variables, unused_unsafe)]
        pub unsafe extern "C" fn $name($($parameter: $type),*) -> Status {
            with_device(|$device| unsafe { $body })
        }
    )+};
}
pub(crate) use export;

export! {
    device;
    fn cuInit() {}
    fn cuDriverGetVersion(version: &mut u32) {
        *version = env::var("EMULATOR_DRIVER_VERSION").map_or(13000, |version| version.parse().unwrap());
    }
    fn cuDeviceGetCount(count: &mut u32) { *count = 1 }
    fn cuDeviceGet(ordinal: &mut u32) { *ordinal = 0 }
    fn cuDeviceGetAttribute(value: &mut u32, attribute: u32) { *value = get_attribute(attribute) }
    fn cuDeviceGetName(name: &mut [u8; 9]) { *name = *b"emulator\0" }
    fn cuDevicePrimaryCtxRetain(context: &mut Handle) { *context = 1 }
    fn cuDevicePrimaryCtxRelease_v2() {}
    fn cuCtxGetCurrent(context: &mut Handle) { *context = 1 }
    fn cuCtxSetCurrent() {}
    fn cuCtxSynchronize() {}
    fn cuStreamCreate(stream: &mut Handle) { *stream = 3 }
    fn cuStreamDestroy_v2() {}
    fn cuStreamSynchronize() {}
    fn cuStreamIsCapturing(stream: Handle, status: &mut u32) { *status = 0 }
    fn cuDeviceGetDefaultMemPool(pool: &mut Handle) { *pool = 1 }
    fn cuMemPoolSetAttribute() {}
    fn cuFuncSetAttribute() {}
    fn cuModuleUnload() {}

    fn cuMemGetInfo_v2(free: &mut usize, total: &mut usize) {
        (*free, *total) = (MEMORY_SIZE - device.memory.allocated_size, MEMORY_SIZE);
    }
    fn cuMemFreeAsync(address: u64) { device.memory.free(address) }
    fn cuMemsetD8Async(address: u64, value: u8, size: usize) { device.memory.get_bytes(address, size).fill(value) }
    fn cuMemcpyHtoDAsync_v2(destination: u64, source: *const u8, size: usize) {
        device.memory.get_bytes(destination, size).copy_from_slice(slice::from_raw_parts(source, size));
    }
    fn cuMemcpyDtoHAsync_v2(destination: *mut u8, source: u64, size: usize) {
        slice::from_raw_parts_mut(destination, size).copy_from_slice(device.memory.get_bytes(source, size));
    }
    fn cuMemcpyDtoDAsync_v2(destination: u64, source: u64, size: usize) {
        let bytes = device.memory.get_bytes(source, size).to_vec();
        device.memory.get_bytes(destination, size).copy_from_slice(&bytes);
    }

    // candle loads its kernels as PTX.
    fn cuModuleLoadData(module: &mut Handle, image: *const c_char) {
        *module = device.modules.len();
        let is_fatbin = *image.cast::<[u8; 4]>() == FATBIN_MAGIC;
        device.modules.push(if is_fatbin { PTX.clone() } else { CStr::from_ptr(image).to_str().unwrap().into() });
    }
    fn cuModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char) {
        let name = CStr::from_ptr(name).to_str().unwrap();
        *function = device.kernels.iter().position(|kernel| kernel.name == name).unwrap_or_else(|| {
            device.kernels.push(compile_kernel(&device.modules[module], name, &mut device.memory));
            device.kernels.len() - 1
        });
    }
    fn cuLaunchKernelEx(config: &LaunchConfig, function: Handle, arguments: *const *const u8) {
        launch_kernel(device, config, function, arguments);
    }
    fn cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_size: u32, stream: Handle, arguments: *const *const u8
    ) {
        let config = LaunchConfig {
            grid_size: [grid_x, grid_y, grid_z],
            block_size: [block_x, block_y, block_z],
            shared_size,
            stream,
            first_attribute: std::ptr::null(),
            attribute_count: 0,
        };
        launch_kernel(device, &config, function, arguments);
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocAsync(address: &mut u64, size: usize) -> Status {
    let mut device = DEVICE.lock().unwrap();
    let is_full = env::var_os("EMULATOR_OUT_OF_MEMORY").is_some_and(|path| Path::new(&path).exists());
    if is_full || device.memory.allocated_size + size > MEMORY_SIZE {
        return OUT_OF_MEMORY;
    }
    *address = device.memory.insert(vec![0xff; size]);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorString(status: Status, message: &mut *const c_char) -> Status {
    *message = if status == OUT_OF_MEMORY { c"out of memory" } else { c"emulated device fault" }.as_ptr();
    SUCCESS
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    grid_size: [u32; 3],
    block_size: [u32; 3],
    shared_size: u32,
    stream: Handle,
    /// An attribute starts with its id.
    first_attribute: *const u32,
    attribute_count: u32,
}

unsafe fn launch_kernel(device: &mut Device, config: &LaunchConfig, function: Handle, arguments: *const *const u8) {
    let kernel = &device.kernels[function];
    let &LaunchConfig { grid_size, block_size, shared_size, .. } = config;
    let is_valid = !grid_size.contains(&0)
        && grid_size[1].max(grid_size[2]) <= 65535
        && (1..=1024).contains(&block_size.iter().product::<u32>())
        && kernel.static_shared_size + shared_size as usize <= MAX_SHARED_SIZE;
    assert!(is_valid, "invalid launch of {}: {grid_size:?} x {block_size:?}, {shared_size} bytes", kernel.name);
    if let Some(path) = env::var_os("EMULATOR_TRACE") {
        writeln!(fs::File::options().create(true).append(true).open(path).unwrap(), "{}", kernel.name).unwrap();
    }
    let read_argument =
        |index: usize| unsafe { slice::from_raw_parts(*arguments.add(index), kernel.parameters[index].size).to_vec() };
    let launch = Launch {
        grid_size,
        block_size,
        dynamic_shared_size: shared_size as usize,
        arguments: (0..kernel.parameters.len()).map(read_argument).collect(),
        overlaps_previous_grid: config.attribute_count > 0
            && unsafe { *config.first_attribute } == PROGRAMMATIC_STREAM_SERIALIZATION,
    };
    run_grid(kernel, &launch, &mut device.memory);
}
