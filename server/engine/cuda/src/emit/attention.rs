//! Attention: one kernel over the context, another over the SID prefix, or both with one softmax.

use recogem_engine_stages::{Attention, Kv, Linear, ValueId};

use super::{calls::Class, emitter::Emitter, gemm::constants, value::Value};
use crate::{
    arena::Held,
    constant::{Bias, Constant, Weight},
    formats::Format,
    kernels::{
        Matrix, Operand, Ptr,
        ops::{self, Prefix, Projection, Queries},
    },
};

pub fn attention(e: &mut Emitter, out: ValueId, attention: &Attention) -> Value {
    let queries = e.read_matrix(attention.query);
    if attention.prefix.is_empty() {
        return context_only(e, out, attention, &queries, None);
    }
    // The prefix's kernel takes the context's results and normalisers into its own softmax.
    let partial = attention.context.map(|_| {
        let (whole, _keys) = over_context(e, attention, *queries, None, Operand::Bf16(*queries));
        in_runs(e, whole, whole.best_runs(e.bucket.target))
    });
    let partial = partial.as_ref().map(|(result, normalizers)| (**result, **normalizers));
    over_prefix(e, out, attention, *queries, partial)
}

pub fn with_query_projection(
    e: &mut Emitter,
    out: ValueId,
    linear: &Linear,
    factor: f32,
    attention: &Attention,
) -> Value {
    let input = e.read(linear.input);
    let factor = Some(factor.to_bits());
    let weight = Weight { factor, permuted: true, ..Weight::of(&linear.weights) };
    let (view, bias) =
        constants(e, &input, weight, Bias { scaled: true, ..Bias::of(&linear.biases) });
    let weights = view.bf16().expect("the weight is in bf16");
    let projection = Projection { rows: input.matrix(), weights, bias, norm: input.norm() };
    // The queries are never in memory, so this is only their shape.
    let queries = Matrix::new(Ptr::default(), projection.rows.rows, e.program.width(out));
    context_only(e, out, attention, &Held::fixed(queries), Some(projection))
}

fn context_only(
    e: &mut Emitter,
    out: ValueId,
    attention: &Attention,
    queries: &Held<Matrix>,
    projection: Option<Projection>,
) -> Value {
    let (head_dim, writes_fp8) = (attention.head_dim, e.bucket.attends_with_wgmma(attention));
    // A result that overwrites its queries takes no more of L2, which is worth 1.5% on an H100.
    let over = (queries.stride == Matrix::stride(queries.width)).then_some(queries);
    let out = result(e, out, **queries, writes_fp8.then_some(head_dim), over);
    let (whole, _keys) = over_context(e, attention, **queries, projection, out.only_operand());
    // Few beams over a long context would leave most of the card idle, so the keys are split into
    // runs, whose results a second kernel joins.
    let call = match whole.best_runs(e.bucket.target) {
        1 => whole.call(e.bucket.target),
        runs => {
            let (results, normalizers) = in_runs(e, whole, runs);
            whole.join(*results, *normalizers)
        }
    };
    e.push(Class::ContextAttention, call);
    out
}

/// Memory for the result: in FP8 alone if the kernel has a span for that and no reader needs more.
fn result(
    e: &Emitter,
    out: ValueId,
    queries: Matrix,
    fp8_span: Option<usize>,
    over: Option<&Held<Matrix>>,
) -> Value {
    match fp8_span.filter(|_| e.formats.of(out) == Format::operand(true)) {
        Some(span) => {
            Value { fp8: Some(e.quantized(queries.rows, queries.width, span)), ..Value::default() }
        }
        None => e.result(out, over).into(),
    }
}

/// Attends to each of so many runs of the context, and gives the results and each head's normalisers.
fn in_runs(e: &mut Emitter, whole: ops::Attention, runs: usize) -> (Held<Matrix>, Held<Ptr>) {
    let (rows, width) = (runs * whole.queries.rows, whole.queries.width);
    let (results, normalizers) =
        (e.matrix(rows, width), e.arena.bytes(4 * rows * width / whole.head_dim));
    e.push(Class::ContextAttention, whole.in_runs(*results, *normalizers).call(e.bucket.target));
    (results, normalizers)
}

fn bias_table(e: &Emitter, attention: &Attention, len: usize) -> Option<Ptr> {
    attention.bias.clone().map(|bias| e.constant(Constant::BiasTable { bias, len }))
}

/// The attention over whole contexts, and the keys and values that must be held until it is emitted.
fn over_context(
    e: &mut Emitter,
    attention: &Attention,
    queries: Matrix,
    projection: Option<Projection>,
    out: Operand,
) -> (ops::Attention, [Held<Matrix>; 2]) {
    let &Attention {
        query: _,
        head_dim,
        scale,
        context,
        ref prefix,
        causal,
        bias: _,
        window,
        activation,
    } = attention;
    let Kv { keys, values } = context.expect("an attention has a context or a prefix");
    let [keys, values] = [keys, values].map(|id| {
        let computed = e.read_matrix(id);
        e.resumed_output(id).map_or(computed, |(all, _)| Held::fixed(all))
    });
    let max_len = e.contract().max_context();
    let whole = ops::Attention {
        queries,
        projection,
        kind: e.live.map_or(Queries::Tokens { causal }, |l| Queries::Beams(e.bucket.rows(l.step))),
        keys: *keys,
        values: *values,
        head_dim,
        scale,
        spans: e.key_spans(),
        query_spans: e.spans(),
        batch: e.bucket.batch,
        max_len,
        // The prefix has the newest keys, and the context gets what is left of the window.
        window: window.map(|window| window.saturating_sub(prefix.len())),
        runs: 1,
        bias: bias_table(e, attention, max_len + prefix.len()),
        after: prefix.len(),
        activation,
        normalizers: None,
        backwards: e.live.is_some() && e.next_direction(),
        out,
    };
    (whole, [keys, values])
}

fn over_prefix(
    e: &mut Emitter,
    out: ValueId,
    attention: &Attention,
    queries: Matrix,
    context: Option<(Matrix, Ptr)>,
) -> Value {
    let &Attention { head_dim, scale, ref prefix, window, activation, .. } = attention;
    let steps = prefix.iter().map(|kv| (e.read_matrix(kv.keys), e.read_matrix(kv.values)));
    let steps = Vec::from_iter(steps);
    // Only our own GEMM takes several scales in a row.
    let span =
        Prefix::fp8_span(queries.width, head_dim).filter(|_| e.bucket.target.capabilities.wgmma);
    let out = result(e, out, queries, span, None);
    let prefix = Prefix {
        queries,
        head_dim,
        scale,
        steps: steps.iter().map(|(keys, values)| (**keys, **values)).collect(),
        ancestors: e.ancestors(steps.len() - 1),
        context,
        window,
        activation,
        backwards: e.next_direction(),
        bias: bias_table(e, attention, steps.len()),
        out: out.only_operand(),
    };
    e.push(Class::PrefixAttention, prefix.call());
    out
}
