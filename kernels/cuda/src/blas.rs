//! GEMMs on cuBLASLt.

use std::{collections::HashMap, ffi::c_void, mem, ptr, sync::OnceLock};

use cudarc::cublaslt::{
    result::{self, CublasError},
    sys::{self, cublasLtMatmulAlgo_t as Algorithm, cublasLtMatmulDescAttributes_t as Attribute},
};
use parking_lot::Mutex;

use crate::{Call, Error, Matrix, Operand, Ptr, Quantized, Stream, driver::check_library, padded};

const CANDIDATES: usize = 8;
/// The rows on which two algorithms' rounding is compared.
const COMPARED_ROWS: usize = 128;

/// See [`BlasGemm::shape`]. The number of rows is first.
type Shape = [usize; 11];

/// `out = a · wᵀ + bias + residual`. `w` has a row for each padded column of `out`.
///
/// In FP8, `a`'s scales are left out, since only Hopper's kernels of the library take one for each row.
#[derive(Debug, Clone, Copy)]
pub struct BlasGemm {
    pub a: Operand,
    pub w: Operand,
    /// One row of bf16.
    pub bias: Option<Ptr>,
    /// It may be `out`.
    pub residual: Option<Matrix>,
    pub out: Matrix,
    /// [`BlasGemm::WORKSPACE`] bytes.
    pub workspace: Ptr,
    /// Whether a row must get the same bits whatever the number of rows. It then must be tuned.
    pub invariant: bool,
    pub batch: Option<BlasBatch>,
}

/// Many GEMMs of one shape, with neither a bias nor a residual. `a` and `out` give that shape,
/// and `w` holds all their weights.
#[derive(Debug, Clone, Copy)]
pub struct BlasBatch {
    pub count: usize,
    /// `[3, count]` of addresses, each a multiple of 128: those of `w`, of `a` and of `out`.
    pub pointers: Ptr,
}

impl BlasGemm {
    pub const WORKSPACE: usize = 32 << 20;

    /// All that the choice of an algorithm depends on.
    pub(crate) fn shape(&self) -> Shape {
        let Self { a, w: _, bias, residual, out, invariant, batch, workspace: _ } = self;
        let residual_stride = residual.map_or(0, |r| r.stride);
        [
            a.rows(),
            self.columns(),
            a.width(),
            a.stride(),
            a.fp8().is_some().into(),
            out.stride,
            residual_stride,
            bias.is_some().into(),
            self.alignment(),
            (*invariant).into(),
            batch.map_or(0, |batch| batch.count),
        ]
    }

    /// The rows of `w` that one GEMM multiplies by.
    pub(crate) fn columns(&self) -> usize {
        if self.batch.is_some() { self.out.width } else { self.w.rows() }
    }

    /// The bytes that every matrix's address is a multiple of.
    fn alignment(&self) -> usize {
        let residual = self.residual.unwrap_or(self.out);
        let addresses = [self.a.ptr(), self.w.ptr(), residual.ptr, self.out.ptr];
        let most = if self.batch.is_some() { 128 } else { 256 };
        1 << addresses.iter().fold(most, |bits, ptr| bits | ptr.0).trailing_zeros()
    }
}

/// What the library does not support is [`Error::Unavailable`], so that tuning can drop that way.
impl From<CublasError> for Error {
    fn from(error: CublasError) -> Self {
        let text = format!("cuBLASLt: {:?}", error.0);
        match error.0 {
            sys::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED => Error::Unavailable(text),
            _ => Error::Driver(text),
        }
    }
}

/// The library is opened at first use: the wgmma kernels do without it.
#[derive(Default)]
pub(crate) struct Blas {
    /// The handle's address. It lasts as long as the process.
    handle: OnceLock<Result<usize, Error>>,
    chosen: Mutex<HashMap<Shape, Algorithm>>,
}

impl Blas {
    fn handle(&self) -> Result<sys::cublasLtHandle_t, Error> {
        let open = || {
            // SAFETY: this only tries to open the library.
            if !unsafe { sys::is_culib_present() } {
                return Err(Error::Unavailable(
                    "cuBLASLt is not on the library path; install CUDA 12.9 or later, or PyPI's \
                     nvidia-cublas-cu12, and add its folder to LD_LIBRARY_PATH"
                        .into(),
                ));
            }
            // SAFETY: the library is present, and only returns a number.
            check_library("cuBLASLt", (unsafe { sys::cublasLtGetVersion() } / 10_000) as i32)?;
            Ok(result::create_handle()? as usize)
        };
        Ok(self.handle.get_or_init(open).clone()? as _)
    }

    /// With the tuned algorithm, or the library's first choice.
    pub unsafe fn run(&self, stream: &Stream, gemm: &BlasGemm) -> Result<(), Error> {
        let problem = Problem::new(self.handle()?, gemm)?;
        let tuned = self.chosen.lock().get(&gemm.shape()).copied();
        let algorithm = tuned.map_or_else(|| problem.candidates(1).map(|found| found[0]), Ok)?;
        // SAFETY: the caller's promise.
        unsafe { problem.run(stream, &algorithm) }
    }

    pub unsafe fn tune(
        &self,
        stream: &Stream,
        gemm: &BlasGemm,
        rest: &dyn Fn(f32),
    ) -> Result<(), Error> {
        if self.chosen.lock().contains_key(&gemm.shape()) {
            return Ok(());
        }
        let problem = Problem::new(self.handle()?, gemm)?;
        let mut candidates = problem.candidates(CANDIDATES)?;
        let of_other_rows =
            |(shape, _): &(&Shape, _)| gemm.invariant && shape[1..] == gemm.shape()[1..];
        let settled =
            self.chosen.lock().iter().find(of_other_rows).map(|(_, algorithm)| *algorithm);
        if let Some(settled) = settled {
            // SAFETY: the caller's promise.
            candidates = unsafe { problem.rounding_like(stream, settled, candidates) }?;
        }
        let flops = Call::Blas(*gemm).work().flops;
        // SAFETY: the caller's promise.
        let fastest = unsafe {
            stream.fastest(&candidates, flops, |algorithm| problem.run(stream, algorithm), rest)
        }?;
        self.chosen.lock().insert(gemm.shape(), *fastest);
        Ok(())
    }
}

/// A gemm as the library sees it: by columns, so that it computes `outᵀ = w · aᵀ`.
struct Problem<'a> {
    handle: sys::cublasLtHandle_t,
    gemm: &'a BlasGemm,
    operation: sys::cublasLtMatmulDesc_t,
    preference: sys::cublasLtMatmulPreference_t,
    /// Of `w`, `a`, `residual` and `out`.
    layouts: Vec<sys::cublasLtMatrixLayout_t>,
}

impl<'a> Problem<'a> {
    fn new(handle: sys::cublasLtHandle_t, gemm: &'a BlasGemm) -> Result<Self, Error> {
        use sys::{cublasLtMatmulPreferenceAttributes_t::*, cublasLtMatrixLayoutAttribute_t::*};
        let compute = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        let operation = result::create_matmul_desc(compute, sys::cudaDataType::CUDA_R_32F)?;
        let preference = result::create_matmul_pref()?;
        let mut problem = Self { handle, gemm, operation, preference, layouts: Vec::new() };
        let [residual, out] = [gemm.residual.unwrap_or(gemm.out), gemm.out].map(Operand::Bf16);
        for m in [gemm.w.with_rows(gemm.columns()), gemm.a, residual, out] {
            let kind = match m {
                Operand::Bf16(_) => sys::cudaDataType::CUDA_R_16BF,
                Operand::Fp8(_) => sys::cudaDataType::CUDA_R_8F_E4M3,
            };
            let (width, rows) = (m.padded_width() as u64, m.rows() as u64);
            let layout = result::create_matrix_layout(kind, width, rows, m.stride() as i64)?;
            problem.layouts.push(layout);
            if let Some(batch) = gemm.batch {
                let mode = sys::cublasLtBatchMode_t::CUBLASLT_BATCH_MODE_POINTER_ARRAY;
                let too_old = |_| Error::Unavailable("this needs cuBLASLt 12.9 or later".into());
                set_layout(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_MODE, mode as u32)
                    .map_err(too_old)?;
                set_layout(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch.count as u32)?;
            }
        }
        if let Operand::Fp8(w) = gemm.w {
            problem.set(Attribute::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, w.scales().0)?;
            problem.set(Attribute::CUBLASLT_MATMUL_DESC_FAST_ACCUM, 1i8)?;
        }
        const TRANSPOSE: i32 = 1;
        problem.set(Attribute::CUBLASLT_MATMUL_DESC_TRANSA, TRANSPOSE)?;
        if let Some(bias) = gemm.bias {
            problem.set(
                Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE,
                sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS,
            )?;
            problem.set(Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.0)?;
        }
        problem.prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, BlasGemm::WORKSPACE as u64)?;
        // Partial sums that are added in bf16 would lose precision, and where any are cut depends on
        // the number of rows.
        let partial_sums = match gemm.invariant {
            true => sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_NONE,
            false => sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
        };
        problem.prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, partial_sums as u32)?;
        for operand in [
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ] {
            problem.prefer(operand, gemm.alignment() as u32)?;
        }
        Ok(problem)
    }

    fn set<T>(&self, attribute: Attribute, value: T) -> Result<(), CublasError> {
        // SAFETY: the library copies the value, and checks its size against the attribute's.
        unsafe {
            result::set_matmul_desc_attribute(
                self.operation,
                attribute,
                ptr::from_ref(&value).cast(),
                size_of::<T>(),
            )
        }
    }

    fn prefer<T>(
        &self,
        attribute: sys::cublasLtMatmulPreferenceAttributes_t,
        value: T,
    ) -> Result<(), CublasError> {
        // SAFETY: as in `set`.
        unsafe {
            result::set_matmul_pref_attribute(
                self.preference,
                attribute,
                ptr::from_ref(&value).cast(),
                size_of::<T>(),
            )
        }
    }

    /// At least one, in the library's order.
    fn candidates(&self, most: usize) -> Result<Vec<Algorithm>, Error> {
        let (l, mut count) = (&self.layouts, 0);
        // SAFETY: the results are plain data, and the library fills `most` of them at most.
        let found = unsafe {
            let mut found: [sys::cublasLtMatmulHeuristicResult_t; CANDIDATES] = mem::zeroed();
            sys::cublasLtMatmulAlgoGetHeuristic(
                self.handle,
                self.operation,
                l[0],
                l[1],
                l[2],
                l[3],
                self.preference,
                most.min(CANDIDATES) as i32,
                found.as_mut_ptr(),
                &mut count,
            )
            .result()?;
            found
        };
        if count == 0 {
            return Err(Error::Unavailable(format!(
                "cuBLASLt has no algorithm for {:?}",
                self.gemm.shape()
            )));
        }
        Ok(found[..count as usize].iter().map(|result| result.algo).collect())
    }

    /// `settled`, and those of `candidates` that give its bits. The weight's own rows are the input,
    /// since the real input may hold anything.
    unsafe fn rounding_like(
        &self,
        stream: &Stream,
        settled: Algorithm,
        candidates: Vec<Algorithm>,
    ) -> Result<Vec<Algorithm>, Error> {
        let BlasGemm { w, out, .. } = *self.gemm;
        let rows = COMPARED_ROWS.min(w.rows()).min(out.rows);
        let (a, out) = (w.with_rows(rows), Matrix { rows, ..out });
        let sample = BlasGemm { a, out, residual: None, ..*self.gemm };
        let sample = Problem::new(self.handle, &sample)?;
        let bits = |algorithm| {
            let mut words = vec![0; ((rows - 1) * out.stride + padded(out.width)) / 2];
            // SAFETY: the sample is within this GEMM's matrices.
            unsafe {
                sample.run(stream, algorithm).and_then(|()| stream.download(&mut words, out.ptr))
            }?;
            Ok::<_, Error>(words)
        };
        let expected = bits(&settled)?;
        let alike =
            candidates.iter().filter(|other| bits(other).is_ok_and(|bits| bits == expected));
        Ok([&settled].into_iter().chain(alike).copied().collect())
    }

    unsafe fn run(&self, stream: &Stream, algorithm: &Algorithm) -> Result<(), Error> {
        let (BlasGemm { a, w, residual, out, workspace, batch, .. }, l) =
            (self.gemm, &self.layouts);
        // An FP8 weight's scale is stored as its largest magnitude.
        let factor = if w.fp8().is_some() { 1.0 / Quantized::MAX } else { 1.0 };
        let factors = [factor, if residual.is_some() { 1.0f32 } else { 0.0 }];
        let [alpha, beta] = factors.each_ref().map(|factor| ptr::from_ref(factor).cast());
        let at = |ptr: Ptr| ptr.0 as *mut c_void;
        let [w, a, residual, out] = match batch {
            Some(batch) => [0, 1, 2, 2].map(|nth| batch.pointers.offset(8 * nth * batch.count)),
            None => [w.ptr(), a.ptr(), residual.unwrap_or(*out).ptr, out.ptr],
        };
        // SAFETY: the caller's promise.
        Ok(unsafe {
            result::matmul(
                self.handle,
                self.operation,
                alpha,
                beta,
                at(w),
                l[0],
                at(a),
                l[1],
                at(residual),
                l[2],
                at(out),
                l[3],
                algorithm,
                at(*workspace),
                BlasGemm::WORKSPACE,
                stream.raw.cu_stream().cast(),
            )
        }?)
    }
}

fn set_layout(
    layout: sys::cublasLtMatrixLayout_t,
    attribute: sys::cublasLtMatrixLayoutAttribute_t,
    value: u32,
) -> Result<(), CublasError> {
    // SAFETY: the library copies the value, and checks its size against the attribute's.
    unsafe { result::set_matrix_layout_attribute(layout, attribute, (&raw const value).cast(), 4) }
}

impl Drop for Problem<'_> {
    fn drop(&mut self) {
        // SAFETY: each was made in `new` and is destroyed once. These only free host memory.
        unsafe {
            for &layout in &self.layouts {
                let _ = result::destroy_matrix_layout(layout);
            }
            let _ = result::destroy_matmul_pref(self.preference);
            let _ = result::destroy_matmul_desc(self.operation);
        }
    }
}
