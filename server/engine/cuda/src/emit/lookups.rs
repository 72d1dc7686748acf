//! Operators that copy rows or columns: from tables, from the request, or from other values.

use std::slice::from_ref;

use recogem_contract::{Pooling, Rows};
use recogem_engine_stages::{EmbedColumns, ValueId};

use super::{calls::Class, emitter::Emitter, value::Value};
use crate::{
    constant::{Constant, Weight},
    inputs::List,
    kernels::{
        Matrix,
        ops::{self, Index, Lookup, Positions},
    },
};

/// Row r reads row r.
const OWN: Index = Index::Repeated(1);

pub fn embed(e: &mut Emitter, out: ValueId, sequence: usize, columns: &[EmbedColumns]) -> Value {
    let (input, at) = (&e.contract().inputs[sequence], &e.inputs.sequences[sequence]);
    let lookups = Vec::from_iter(columns.iter().map(|columns| match *columns {
        EmbedColumns::Table { ref table, id } => {
            lookup(e, table, Index::Listed(e.input(at.ids + id), input.id_bounds.len()))
        }
        EmbedColumns::Dense { start, width } => {
            let dense = Matrix::new(e.input(at.dense), at.rows, input.dense_width);
            Lookup { table: dense.columns(start, width), index: OWN }
        }
    }));
    gather(e, out, &lookups)
}

pub fn constant(e: &mut Emitter, out: ValueId, weight: &str) -> Value {
    let table = Matrix::new(e.constant(Constant::Row(weight.into())), 1, e.program.width(out));
    gather(e, out, &[Lookup { table, index: Index::Repeated(u32::MAX as usize) }])
}

pub fn position(
    e: &mut Emitter,
    out: ValueId,
    table: &String,
    rows: Rows,
    from_end: bool,
) -> Value {
    let index = match e.live.map(|_| e.positions()) {
        Some(Positions::After { requests, spans, step }) => {
            Index::Position { requests, spans, step }
        }
        _ => Index::Listed(e.list(List::of_position(rows, from_end)), 1),
    };
    let lookup = lookup(e, table, index);
    gather(e, out, &[lookup])
}

pub fn token(e: &mut Emitter, out: ValueId, table: &String) -> Value {
    let (tokens, stride) = e.step_rows().tokens();
    let lookup = lookup(e, table, Index::Listed(tokens, stride));
    gather(e, out, &[lookup])
}

pub fn pool(e: &mut Emitter, out: ValueId, input: ValueId, kind: Pooling) -> Value {
    let spans = match e.program[input].shape.rows {
        Rows::Sequence(sequence) => e.list(List::Spans(sequence)),
        _ => e.spans(),
    };
    let (input, out) = (e.read_matrix(input), e.result(out, None));
    e.push(Class::Other, ops::pool(*input, spans, kind == Pooling::Last, *out));
    out.into()
}

pub fn repeat(e: &mut Emitter, out: ValueId, input: ValueId) -> Value {
    let index = match e.program[out].shape.rows {
        Rows::Beams => {
            let (requests, stride) = e.step_rows().requests();
            Index::Listed(requests, stride)
        }
        rows => Index::Listed(e.list(List::Requests(rows)), 1),
    };
    let input = e.read_matrix(input);
    gather(e, out, &[Lookup { table: *input, index }])
}

pub fn ancestor(e: &mut Emitter, out: ValueId, input: ValueId, step: usize) -> Value {
    let (input, (ancestors, stride)) = (e.read_matrix(input), e.step_rows().ancestors(step));
    gather(e, out, &[Lookup { table: *input, index: Index::Listed(ancestors, stride) }])
}

pub fn concat(e: &mut Emitter, out: ValueId, inputs: &[ValueId]) -> Value {
    let held = Vec::from_iter(inputs.iter().map(|&input| e.read_matrix(input)));
    gather(e, out, &Vec::from_iter(held.iter().map(|input| Lookup { table: **input, index: OWN })))
}

/// A view if the columns are whole vectors, and otherwise a copy.
pub fn slice(e: &mut Emitter, out: ValueId, input: ValueId, start: usize, width: usize) -> Value {
    let input = e.read_matrix(input);
    match Matrix::can_slice(input.width, start, width) {
        true => input.map(|matrix| matrix.columns(start, width)).into(),
        false => gather(e, out, &[Lookup { table: input.columns(start, width), index: OWN }]),
    }
}

pub fn join(e: &mut Emitter, out: ValueId, inputs: &[ValueId]) -> Value {
    let (out, segments) = (e.result(out, None), e.contract().segments().enumerate());
    let slots =
        segments.flat_map(|(segment, (_, tokens))| (0..tokens).map(move |slot| (segment, slot)));
    for ((segment, slot), &input) in slots.zip(inputs) {
        let (input, destinations) = (e.read_matrix(input), Some(e.list(List::TokenRows(segment))));
        let out = Matrix { ptr: out.ptr.offset(2 * slot * out.stride), ..*out };
        let copy = ops::Activate { input: *input, out, destinations, ..Default::default() };
        e.push(Class::Other, copy.call());
    }
    out.into()
}

fn lookup(e: &Emitter, table: &String, index: Index) -> Lookup {
    let shape = &e.contract().weights[table];
    let ptr = e.constant(Constant::Weight(Weight::of(from_ref(table))));
    Lookup { table: Matrix::new(ptr, shape[0], shape[1]), index }
}

fn gather(e: &mut Emitter, out: ValueId, lookups: &[Lookup]) -> Value {
    let out = e.result(out, None);
    e.push(Class::Other, ops::gather(lookups, *out));
    out.into()
}
