//! The GPU: its kernels, cuBLAS, and the addresses of tensors.
//!
//! All work goes to one stream, and memory is freed in that stream's order, so a tensor may be dropped as soon as
//! the kernels that use it are launched.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use candle_core::cuda::cudarc::cublas::{self, sys as blas};
use candle_core::cuda::cudarc::driver::{
    self, CudaContext, CudaFunction, CudaModule, CudaStream, DevicePtr, DeviceRepr, sys,
};
use candle_core::cuda::cudarc::nvrtc::Ptx;
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, DType, Device, Error, Result, Shape, Storage, Tensor, bail};

use crate::Linear;

const FATBIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin"));

/// The short kernels of a decode step. From sm_90 on they start before the last one ends, and wait in `wait_for_grid_dependency`.
const STARTED_EARLY: [&str; 7] = [
    "rms_norm",
    "finish_projection",
    "apply_rope",
    "store",
    "decode_attention_64",
    "decode_attention_128",
    "merge_splits",
];

/// A device pointer. 0 is null.
pub type Address = u64;

pub struct CudaRuntime {
    pub device: Device,
    pub stream: Arc<CudaStream>,
    pub multiprocessors: usize,
    /// The compute capability whose features are used.
    pub capability: (i32, i32),
    blas: Arc<cublas::CudaBlas>,
    module: Arc<CudaModule>,
    functions: Mutex<HashMap<&'static str, CudaFunction>>,
}

/// Launches a kernel: `launch!(runtime, name, [blocks; 3], threads, shared bytes; arguments)`.
/// It must be used in an unsafe block: the arguments must match the kernel's, and address enough memory.
macro_rules! launch {
    ($runtime:expr, $name:expr, $grid:expr, $threads:expr, $shared:expr; $($argument:expr),+) => {
        $runtime.launch($name, $grid, $threads, $shared, &mut [$(driver::argument(&$argument)),+])?
    };
}
pub(super) use launch;

pub fn argument(value: &impl DeviceRepr) -> *mut c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}

impl CudaRuntime {
    pub fn count() -> usize {
        CudaContext::device_count().map_or(0, |count| count as usize)
    }

    pub fn open(ordinal: usize, portable: bool) -> Result<Self> {
        super::loader::check_driver()?;
        let device = CudaDevice::new_with_stream(ordinal)?;
        // Never closed: the engine's thread would close cuBLAS while the process's exit handlers unload it.
        std::mem::forget(device.clone());
        let stream = device.cuda_stream();
        let context = stream.context();
        let (major, minor) = context.compute_capability().w()?;
        if major < 8 {
            bail!("the GPU has compute capability {major}.{minor}, and the kernels need 8.0 or later");
        }
        // SAFETY: with one stream there is nothing for events to order. The attribute takes a 64-bit value.
        unsafe {
            device.disable_event_tracking();
            // Otherwise freed activations go back to the driver at every synchronisation.
            let (pool, mut keep) = (driver::result::device::get_default_mem_pool(context.cu_device()).w()?, u64::MAX);
            let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
            sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut keep).cast()).result().w()?;
        }
        Ok(Self {
            multiprocessors: context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT).w()?
                as usize,
            capability: if portable { (8, 0) } else { (major, minor) },
            module: context.load_module(Ptx::from_binary(FATBIN.to_vec())).w()?,
            blas: device.cublas_handle(),
            functions: Mutex::default(),
            device: Device::Cuda(device),
            stream,
        })
    }

    /// # Safety
    /// As for [`launch`].
    pub unsafe fn launch(
        &self,
        name: &'static str,
        [x, y, z]: [usize; 3],
        threads: usize,
        shared: usize,
        arguments: &mut [*mut c_void],
    ) -> Result<()> {
        self.stream.context().bind_to_thread().w()?;
        let mut early = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: x as u32,
            gridDimY: y as u32,
            gridDimZ: z as u32,
            blockDimX: threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared as u32,
            hStream: self.stream.cu_stream(),
            attrs: &raw mut early,
            numAttrs: (self.capability.0 >= 9 && STARTED_EARLY.contains(&name)).into(),
        };
        let function = self.function(name, shared)?;
        // SAFETY: the caller vouches for the arguments, and the driver copies them before it returns.
        unsafe { sys::cuLaunchKernelEx(&config, function.cu_function(), arguments.as_mut_ptr(), std::ptr::null_mut()) }
            .result()
            .w()
    }

    /// A kernel is always launched with the same amount of shared memory.
    fn function(&self, name: &'static str, shared: usize) -> Result<CudaFunction> {
        let mut functions = self.functions.lock().expect("no holder panics");
        if !functions.contains_key(name) {
            let function = self.module.load_function(name).w()?;
            function
                .set_attribute(
                    sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    shared as i32,
                )
                .w()?;
            functions.insert(name, function);
        }
        Ok(functions[name].clone())
    }

    /// A tensor for a kernel to fill.
    pub fn output(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        // SAFETY: the host never reads device memory through a reference, and any bits are a number.
        unsafe { Tensor::empty(shape, dtype, &self.device) }
    }

    /// Where a contiguous tensor of the given type starts.
    pub fn address(&self, tensor: &Tensor, dtype: DType) -> Result<Address> {
        let (storage, layout) = tensor.storage_and_layout();
        let base = match &*storage {
            Storage::Cuda(storage) if layout.is_contiguous() && tensor.dtype() == dtype => match &storage.slice {
                CudaStorageSlice::U32(slice) => slice.device_ptr(&self.stream).0,
                CudaStorageSlice::I64(slice) => slice.device_ptr(&self.stream).0,
                CudaStorageSlice::BF16(slice) => slice.device_ptr(&self.stream).0,
                CudaStorageSlice::F32(slice) => slice.device_ptr(&self.stream).0,
                CudaStorageSlice::F64(slice) => slice.device_ptr(&self.stream).0,
                _ => bail!("no kernel takes {dtype:?}"),
            },
            _ => bail!("expected a contiguous {dtype:?} tensor on the GPU"),
        };
        Ok(base + (layout.start_offset() * dtype.size_in_bytes()) as u64)
    }

    pub fn optional_f32(&self, tensor: Option<&Tensor>) -> Result<Address> {
        tensor.map_or(Ok(0), |tensor| self.address(tensor, DType::F32))
    }

    /// `x · weightᵀ`, written to a bf16 `y` or added to an f32 one.
    pub fn multiply(&self, x: &Tensor, linear: &Linear, y: &Tensor) -> Result<()> {
        let ((rows, inputs), outputs) = (x.dims2()?, linear.weight.dim(0)?);
        assert_eq!((inputs, y.dims()), (linear.inputs, &[rows, outputs][..]));
        let bf16 = blas::cudaDataType::CUDA_R_16BF;
        let (y_type, kept) = if y.dtype() == DType::F32 { (blas::cudaDataType::CUDA_R_32F, 1f32) } else { (bf16, 0.0) };
        self.stream.context().bind_to_thread().w()?;
        // SAFETY: the shapes were just checked. cuBLAS is column-major, so it computes the transpose.
        let result = unsafe {
            cublas::result::gemm_ex(
                *self.blas.handle(),
                blas::cublasOperation_t::CUBLAS_OP_T,
                blas::cublasOperation_t::CUBLAS_OP_N,
                outputs as i32,
                rows as i32,
                inputs as i32,
                std::ptr::from_ref(&1f32).cast(),
                self.address(&linear.weight, DType::BF16)? as _,
                bf16,
                inputs as i32,
                self.address(x, DType::BF16)? as _,
                bf16,
                inputs as i32,
                std::ptr::from_ref(&kept).cast(),
                self.address(y, y.dtype())? as _,
                y_type,
                outputs as i32,
                blas::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                blas::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        };
        result.map_err(Error::wrap)
    }
}
