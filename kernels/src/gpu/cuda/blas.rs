//! Large products, through cuBLASLt.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, Result, ensure};
use cudarc::cublaslt::{result, sys};

use super::WORKSPACE_BYTES;
use crate::gpu::driver::{Format, Handle, Product, ProductShape};

/// `CUBLAS_OP_T`, which is declared with cuBLAS.
const TRANSPOSED: i32 = 1;

/// `driver` is the newest major version of CUDA that the driver runs.
pub(super) fn version(driver: i32) -> Result<String> {
    // SAFETY: the call takes nothing, and is made only if the library is there.
    let version = unsafe {
        ensure!(
            sys::is_culib_present(),
            "cuBLASLt was not found: install the CUDA toolkit or the `nvidia-cublas` wheel, \
             and put the folder of libcublasLt.so.13 or .12 in LD_LIBRARY_PATH"
        );
        sys::cublasLtGetVersion()
    };
    let major = version as i32 / 10_000;
    let rest = format!("{}.{}", version / 100 % 100, version % 100);
    ensure!(
        (12..=driver).contains(&major),
        "cuBLASLt {major}.{rest} was loaded, but this driver needs a version from 12 to {driver}"
    );
    Ok(format!("{major}.{rest}"))
}

/// One of the library's descriptors, with the function that destroys it.
struct Descriptor<T>(*mut T, unsafe fn(*mut T) -> Result<(), result::CublasError>);

impl<T> Drop for Descriptor<T> {
    fn drop(&mut self) {
        // SAFETY: this is its only owner.
        let _ = unsafe { self.1(self.0) };
    }
}

// SAFETY: cuBLASLt's objects are not tied to a thread.
unsafe impl<T> Send for Descriptor<T> {}

/// The descriptors and the algorithm that cuBLASLt chose for one shape of product.
struct MatmulPlan {
    operation: Descriptor<sys::cublasLtMatmulDescOpaque_t>,
    /// The layouts of the weights, the rows and the result.
    layouts: [Descriptor<sys::cublasLtMatrixLayoutOpaque_t>; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

/// A cuBLASLt handle, with a plan for each shape that has been multiplied.
pub(super) struct Blas {
    /// Bounded by the sizes that rows are padded to.
    plans: HashMap<ProductShape, MatmulPlan>,
    handle: Descriptor<sys::cublasLtContext>,
}

impl Blas {
    pub(super) fn new() -> Result<Self> {
        let handle = result::create_handle().context("cuBLASLt does not start")?;
        Ok(Self { plans: HashMap::new(), handle: Descriptor(handle, result::destroy_handle) })
    }

    pub(super) fn multiply(&mut self, product: &Product, workspace: Handle, stream: Handle) -> Result<()> {
        let MatmulPlan { operation, layouts: [weights, x, out], algorithm } =
            match self.plans.entry(product.shape) {
                Entry::Occupied(plan) => plan.into_mut(),
                Entry::Vacant(place) => place.insert(plan(self.handle.0, product.shape)?),
            };
        let alpha = 1f32;
        let beta = 0f32;
        // SAFETY: the descriptors are alive, and the host reads only the two factors.
        unsafe {
            result::matmul(
                self.handle.0,
                operation.0,
                (&raw const alpha).cast(),
                (&raw const beta).cast(),
                product.weights as _,
                weights.0,
                product.x as _,
                x.0,
                product.out as _,
                out.0,
                product.out as _,
                out.0,
                algorithm,
                workspace as _,
                WORKSPACE_BYTES,
                stream as _,
            )
            .context("cuBLASLt refuses the product")
        }
    }
}

fn plan(handle: sys::cublasLtHandle_t, shape: ProductShape) -> Result<MatmulPlan> {
    let layout = |format, rows: usize, columns: usize| {
        let format = match format {
            Format::Fp8 => sys::cudaDataType::CUDA_R_8F_E4M3,
            Format::Bf16 => sys::cudaDataType::CUDA_R_16BF,
            Format::F16 => sys::cudaDataType::CUDA_R_16F,
            Format::F32 => sys::cudaDataType::CUDA_R_32F,
        };
        let layout = result::create_matrix_layout(format, rows as u64, columns as u64, rows as i64)?;
        anyhow::Ok(Descriptor(layout, result::destroy_matrix_layout))
    };
    let weights = layout(shape.operands, shape.inputs, shape.outputs)?;
    let x = layout(shape.operands, shape.inputs, shape.rows)?;
    let out = layout(shape.result, shape.outputs, shape.rows)?;
    let operation = result::create_matmul_desc(
        sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
        sys::cudaDataType::CUDA_R_32F,
    )?;
    let operation = Descriptor(operation, result::destroy_matmul_desc);
    let preference = Descriptor(result::create_matmul_pref()?, result::destroy_matmul_pref);
    let transposed = TRANSPOSED;
    let workspace = WORKSPACE_BYTES as u64;
    // SAFETY: the descriptors are alive, and each attribute has the type that cuBLASLt documents.
    let choice = unsafe {
        let attribute = sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
        result::set_matmul_desc_attribute(
            operation.0,
            attribute,
            (&raw const transposed).cast(),
            size_of::<i32>(),
        )?;
        let attribute = sys::cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
        result::set_matmul_pref_attribute(
            preference.0,
            attribute,
            (&raw const workspace).cast(),
            size_of::<u64>(),
        )?;
        // Partial sums of a split product would otherwise be allowed to be rounded to the result's type.
        let attribute = sys::cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK;
        let in_float32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        result::set_matmul_pref_attribute(
            preference.0,
            attribute,
            (&raw const in_float32).cast(),
            size_of::<u32>(),
        )?;
        result::get_matmul_algo_heuristic(handle, operation.0, weights.0, x.0, out.0, out.0, preference.0)
    };
    let algorithm = choice.with_context(|| format!("cuBLASLt has no kernel for {shape:?}"))?.algo;
    Ok(MatmulPlan { operation, layouts: [weights, x, out], algorithm })
}
