use std::{cell::RefCell, collections::HashMap, sync::Arc};

use half::bf16;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use recogem_kernels_cpu as cpu;
use recogem_kernels_cuda::{
    Buffer, Call, Gpu, Matrix, Operand, Ptr, Quantized, Stream, Target, padded,
};

/// Relative errors of a row: a few roundings to bf16, and one to e4m3, which is at most 1/16.
pub const BF16: f32 = 0.012;
pub const FP8: f32 = 0.07;

#[derive(Debug, Clone)]
pub struct Host {
    pub values: Vec<f32>,
    pub width: usize,
}

impl Host {
    pub fn rows(&self) -> usize {
        self.values.len() / self.width
    }

    pub fn view(&self) -> cpu::Matrix<'_> {
        cpu::Matrix::new(&self.values, self.width)
    }

    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }

    pub fn from_fn(rows: usize, width: usize, mut value: impl FnMut(usize, usize) -> f32) -> Self {
        Self { values: (0..rows * width).map(|i| value(i / width, i % width)).collect(), width }
    }

    /// What a CPU kernel writes.
    pub fn of(rows: usize, width: usize, kernel: impl FnOnce(cpu::MatrixMut)) -> Self {
        let mut values = vec![0.0; rows * width];
        kernel(cpu::MatrixMut::new(&mut values, width));
        Self { values, width }
    }

    #[track_caller]
    pub fn matches(&self, twin: &Host, tolerance: f32, case: impl std::fmt::Debug) {
        assert_eq!((self.rows(), self.width), (twin.rows(), twin.width), "{case:?}");
        for row in 0..self.rows() {
            let pairs = self.row(row).iter().zip(twin.row(row));
            let (error, size) =
                pairs.fold((0.0, 0.0), |(e, s), (a, b)| (e + (a - b) * (a - b), s + b * b));
            let shown = |host: &Host| host.row(row)[..host.width.min(10)].to_vec();
            assert!(
                error <= tolerance * tolerance * size,
                "{case:?}: row {row} is off by {}: {:?} against {:?}",
                f32::sqrt(error / size),
                shown(self),
                shown(twin),
            );
        }
    }
}

pub struct Rig {
    pub gpu: Arc<Gpu>,
    pub stream: Stream,
    pub target: Target,
    rng: RefCell<SmallRng>,
    buffers: RefCell<Vec<Buffer>>,
}

/// Keys or values: the rows that follow the first `max_len`.
pub fn after(max_len: usize, all: Matrix) -> Matrix {
    Matrix {
        ptr: all.ptr.offset(Matrix::bytes(max_len, all.width)),
        rows: all.rows - max_len,
        ..all
    }
}

/// One of a call's ways, in place of the one that tuning would pick.
pub fn way(call: Call, nth: usize) -> Call {
    match call {
        Call::Choice(ways) => ways[nth % ways.len()].clone(),
        call => call,
    }
}

fn e4m3(byte: u8) -> f32 {
    let (exponent, mantissa) = (i32::from(byte >> 3 & 15), f32::from(byte & 7) / 8.0);
    let size = match byte & 127 {
        127 => f32::NAN,
        ..8 => mantissa / 64.0,
        _ => (1.0 + mantissa) * 2f32.powi(exponent - 7),
    };
    if byte > 127 { -size } else { size }
}

impl Rig {
    pub fn new() -> Self {
        let gpu = Gpu::open(0).unwrap();
        let (stream, rng) = (gpu.stream(false).unwrap(), SmallRng::seed_from_u64(1).into());
        Self { target: gpu.target, gpu, stream, rng, buffers: RefCell::default() }
    }

    pub fn hopper() -> Self {
        let rig = Self::new();
        assert!(
            rig.target.capabilities.wgmma,
            "this test needs an sm_90 card; leave it out with --skip hopper"
        );
        rig
    }

    pub fn below(&self, bound: usize) -> usize {
        self.rng.borrow_mut().random_range(0..bound)
    }

    /// Values that bf16 holds exactly.
    pub fn random(&self, rows: usize, width: usize, deviation: f32) -> Host {
        let mut rng = self.rng.borrow_mut();
        Host::from_fn(rows, width, |_, _| {
            bf16::from_f32(rng.random_range(-1.73..1.73f32) * deviation).to_f32()
        })
    }

    pub fn raw<T: bytemuck::NoUninit>(&self, values: &[T]) -> Ptr {
        let buffer = Buffer::holding(&self.stream, values).unwrap();
        let ptr = buffer.ptr;
        self.buffers.borrow_mut().push(buffer);
        ptr
    }

    /// NaNs in every format.
    pub fn poison(&self, bytes: usize) -> Ptr {
        self.raw(&vec![0xffu8; bytes])
    }

    pub fn put(&self, host: &Host) -> Matrix {
        let rows = host.values.chunks(host.width);
        let rows = rows
            .flat_map(|row| row.iter().copied().chain([0.0; 64]).take(Matrix::stride(host.width)));
        Matrix::new(
            self.raw(&rows.map(bf16::from_f32).collect::<Vec<_>>()),
            host.rows(),
            host.width,
        )
    }

    pub fn blank(&self, rows: usize, width: usize) -> Matrix {
        Matrix::new(self.poison(Matrix::bytes(rows, width)), rows, width)
    }

    pub fn blank_fp8(&self, rows: usize, width: usize, span: usize) -> Quantized {
        Quantized { ptr: self.poison(Quantized::bytes(rows, width, span)), rows, width, span }
    }

    /// In FP8 if there is a `span`.
    pub fn blank_in(&self, rows: usize, width: usize, span: Option<usize>) -> Operand {
        span.map_or_else(
            || Operand::Bf16(self.blank(rows, width)),
            |span| Operand::Fp8(self.blank_fp8(rows, width, span)),
        )
    }

    /// Values of about `deviation`, whose scales differ up to eightfold.
    pub fn random_fp8(&self, rows: usize, width: usize, span: usize, deviation: f32) -> Quantized {
        let stride = Quantized { width, ..Quantized::default() }.stride();
        let value = || (0x60 + self.below(0x1f) + 0x80 * self.below(2)) as u8;
        let byte = |i| if i % stride < width { value() } else { 0 };
        let mut bytes: Vec<u8> = (0..rows * stride).map(byte).collect();
        while bytes.len() < Quantized::bytes(rows, width, span) {
            // Most are one, so that some warps meet a change of scale and others do not.
            let factor = if self.below(20) == 0 { 1 + self.below(8) } else { 4 };
            let scale = if span == 0 { 2.5 } else { factor as f32 / 900.0 };
            bytes.extend((scale * deviation).to_le_bytes());
        }
        Quantized { ptr: self.raw(&bytes), rows, width, span }
    }

    pub fn load(&self, calls: &[Call]) {
        self.gpu
            .load(
                &calls.iter().flat_map(Call::kernels).cloned().collect(),
                &HashMap::new(),
                &recogem_kernels_cuda::KernelCache::from_env(),
            )
            .unwrap_or_else(|e| panic!("{e}"));
    }

    pub fn run(&self, calls: &[Call]) {
        self.load(calls);
        // SAFETY: the rig's buffers live as long as it does.
        unsafe { self.stream.enqueue(calls) }.unwrap();
        self.stream.wait().unwrap_or_else(|error| panic!("{error} in {}", calls[0]));
    }

    pub fn read<T: bytemuck::Pod>(&self, ptr: Ptr, count: usize) -> Vec<T> {
        let mut words = vec![0; count * size_of::<T>() / 4];
        // SAFETY: tests read back what they allocated.
        unsafe { self.stream.download(&mut words, ptr) }.unwrap();
        bytemuck::pod_collect_to_vec(&words)
    }

    pub fn floats(&self, ptr: Ptr, rows: usize, width: usize) -> Host {
        Host { values: self.read(ptr, rows * width), width }
    }

    #[track_caller]
    pub fn get(&self, m: Matrix) -> Host {
        let raw: Vec<bf16> = self.read(m.ptr, (m.rows - 1) * m.stride + padded(m.width));
        let mut padding = raw.chunks(m.stride).flat_map(|row| &row[m.width..padded(m.width)]);
        assert!(padding.all(|x| x.to_f32() == 0.0), "a row's padding is not zero");
        Host::from_fn(m.rows, m.width, |row, column| raw[row * m.stride + column].to_f32())
    }

    pub fn get_in(&self, operand: Operand) -> Host {
        let q = match operand {
            Operand::Bf16(matrix) => return self.get(matrix),
            Operand::Fp8(quantized) => quantized,
        };
        let bytes: Vec<u8> = self.read(q.ptr, Quantized::bytes(q.rows, q.width, q.span));
        let scales: Vec<f32> = bytemuck::pod_collect_to_vec(&bytes[q.rows * q.stride()..]);
        Host::from_fn(q.rows, q.width, |row, column| {
            let scale = column
                .checked_div(q.span)
                .map_or(scales[0] / 448.0, |span| scales[span * q.rows + row]);
            e4m3(bytes[row * q.stride() + column]) * scale
        })
    }

    #[track_caller]
    pub fn check(&self, out: Operand, twin: &Host, case: impl std::fmt::Debug) {
        self.get_in(out).matches(twin, if out.fp8().is_some() { FP8 } else { BF16 }, case);
    }
}
