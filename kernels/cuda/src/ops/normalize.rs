use crate::{
    Call, Matrix, Ptr, Quantized, Squares,
    call::{args, kernel, row_count},
};

/// An RMS norm.
#[derive(Debug, Clone, Copy)]
pub struct Norm {
    /// In f32, padded like a row. Absent where it is folded into the next matrix.
    pub gain: Option<Ptr>,
    pub eps: f32,
}

/// Normalises each `run` columns: the whole row, or a multiple of eight.
#[derive(Debug, Clone, Copy)]
pub struct Normalize {
    pub input: Matrix,
    pub run: usize,
    pub norm: Norm,
    /// Laid out like the gain.
    pub bias: Option<Ptr>,
    /// Whether each run's mean is subtracted first.
    pub centered: bool,
    /// It may be `input`.
    pub out: Matrix,
    /// These two are as for [`prepare`], and only for a norm of whole rows.
    pub out_squares: Option<Squares>,
    pub out_fp8: Option<Quantized>,
}

impl Normalize {
    pub fn call(self) -> Call {
        let Self {
            input,
            run,
            norm: Norm { gain, eps },
            bias,
            centered,
            out,
            out_squares,
            out_fp8,
        } = self;
        let (runs, prepares) = (input.width / run, out_squares.is_some() || out_fp8.is_some());
        assert!(runs == 1 || !prepares);
        let lanes = if prepares { 32 } else { run.div_ceil(8).next_power_of_two().min(32) };
        let kernel = kernel!(
            "normalize",
            RUN = run,
            RUNS = runs,
            LANES = lanes,
            GAIN = gain.is_some(),
            BIAS = bias.is_some(),
            CENTERED = centered,
            PREPARES = prepares,
            SUMS = out_squares.is_some_and(|squares| squares.sums),
            FP8 = out_fp8.is_some(),
        );
        let squares = out_squares.map(|squares| squares.ptr);
        let args = args![out, input, gain, bias, eps, squares, out_fp8, row_count(input.rows)];
        kernel.spread(input.rows * runs * lanes, args)
    }
}

/// Writes each row's `squares` as one part, and the rows in FP8 with one scale each.
pub fn prepare(input: Matrix, squares: Option<Squares>, fp8: Option<Quantized>) -> Call {
    let (sums, squares) = (squares.is_some_and(|s| s.sums), squares.map(|s| s.ptr));
    kernel!("prepare", VECS = input.width.div_ceil(8), SUMS = sums, FP8 = fp8.is_some())
        .spread(32 * input.rows, args![input, squares, fp8, row_count(input.rows)])
}
