//! An elementwise formula as one kernel, whose source is written here.

use super::{Formula, Function, Term};
use crate::{
    Call, Kernel, Matrix, Ptr,
    call::{Arg, args, kernel, row_count},
    layout::device_struct,
};

device_struct! {
    struct Argument {
        matrix: Option<Matrix>,
        vector: Option<Ptr>,
    }
}

/// Each of `vectors` is so many f32, padded like a row. `out` may be an input of its width.
pub fn map(formula: &Formula, inputs: &[Matrix], vectors: &[(Ptr, usize)], out: Matrix) -> Call {
    let of_inputs = inputs.iter().map(|&x| (Argument { matrix: Some(x), vector: None }, x.width));
    let of_vectors =
        vectors.iter().map(|&(x, len)| (Argument { matrix: None, vector: Some(x) }, len));
    let (arguments, widths): (Vec<_>, Vec<_>) = of_inputs.chain(of_vectors).unzip();
    let stretches = Vec::from_iter(widths.iter().map(|width| out.width / width));
    let kernel =
        kernel!("map", WIDTH = out.width, MATRICES = inputs.len(), ARGUMENTS = arguments.len());
    Kernel { generated: source(formula, inputs.len(), &stretches), ..kernel }.spread(
        out.rows * out.width.div_ceil(8),
        args![out, Arg::array(&arguments), row_count(out.rows)],
    )
}

fn source(formula: &Formula, matrices: usize, stretches: &[usize]) -> String {
    let statement = |(index, term): (usize, &Term)| {
        let value = match term {
            Term::Number(bits) => format!("__uint_as_float({bits:#x}u)"),
            Term::Input(input) => format!("x[{input}]"),
            Term::Vector(vector) => format!("x[{}]", matrices + vector),
            Term::Call(function, arguments) => call(*function, arguments),
        };
        format!("  float t{index} = {value};\n")
    };
    let statements = String::from_iter(formula.terms().iter().enumerate().map(statement));
    let stretches = Vec::from_iter(stretches.iter().map(usize::to_string)).join(", ");
    let last = formula.terms().len() - 1;
    format!(
        "constexpr int stretch(int argument) {{\n  int all[] = {{{stretches}}};\n  return all[argument];\n}}\n\
         DEVICE float formula(const float (&x)[ARGUMENTS]) {{\n{statements}  return t{last};\n}}\n"
    )
}

fn call(function: Function, arguments: &[usize]) -> String {
    let [a, b, c] = [0, 1, 2].map(|i| format!("t{}", arguments[i % arguments.len()]));
    match function {
        Function::Add => format!("{a} + {b}"),
        Function::Sub => format!("{a} - {b}"),
        Function::Mul => format!("{a} * {b}"),
        Function::Div => format!("{a} / {b}"),
        Function::Min => format!("fminf({a}, {b})"),
        Function::Max => format!("fmaxf({a}, {b})"),
        Function::Pow => format!("{b} == 2.f ? {a} * {a} : powf({a}, {b})"),
        Function::Less => format!("{a} < {b}"),
        Function::Equal => format!("{a} == {b}"),
        Function::Where => format!("{a} != 0.f ? {b} : {c}"),
        Function::Abs => format!("fabsf({a})"),
        Function::Exp => format!("expf({a})"),
        Function::Log => format!("logf({a})"),
        Function::Sqrt => format!("sqrtf({a})"),
        Function::Tanh => format!("tanhf({a})"),
        Function::Sigmoid => format!("sigmoid({a})"),
        Function::Erf => format!("erff({a})"),
        // `sinf` and `cosf` keep an array on the stack, for reducing huge arguments.
        Function::Sin => format!("sinpif({a} * 0.318309886f)"),
        Function::Cos => format!("cospif({a} * 0.318309886f)"),
        Function::Floor => format!("floorf({a})"),
        Function::Relu => format!("activation<RELU>({a})"),
        // `activation<SILU>` is only as exact as bf16, and later terms may magnify its error.
        Function::Silu => format!("{a} * sigmoid({a})"),
        Function::Gelu => format!("activation<GELU>({a})"),
        Function::GeluTanh => format!("activation<GELU_TANH>({a})"),
    }
}
