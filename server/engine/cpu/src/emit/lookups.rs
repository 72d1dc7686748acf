//! Operators that take whole rows: from tables, from the request, from the context cache, or from other values.

use std::iter;

use recogem_contract::{Pooling, Rows, Tensor};
use recogem_engine_stages::EmbedColumns;
use recogem_kernels_cpu::{Matrix, MatrixMut, mean_of_rows};

use super::emitter::{Emitter, Kernel};
use crate::{value::Value, weights::read_row};

pub fn embed(
    e: &Emitter,
    sequence: usize,
    columns: &[EmbedColumns],
    rows: Rows,
    width: usize,
) -> Kernel {
    // Each run of columns: its table unless it is dense, where it is in an event, and its width.
    let runs = Vec::from_iter(columns.iter().map(|columns| match *columns {
        EmbedColumns::Table { ref table, id } => {
            let table = e.tensor(table);
            (Some(table.clone()), id, table.shape[1])
        }
        EmbedColumns::Dense { start, width } => (None, start, width),
    }));
    let input = &e.artifacts.plan.contract.inputs[sequence];
    let (id_width, dense_width) = (input.id_bounds.len(), input.dense_width);
    Box::new(move |context, _, _| {
        let events = context.events(sequence, rows);
        Value::new(events.len(), width, |mut out| {
            for (row, event) in events.iter().enumerate() {
                let ids = &event.events.ids[event.index * id_width..];
                let dense = &event.events.dense[event.index * dense_width..];
                let mut rest = out.row(row);
                for &(ref table, column, width) in &runs {
                    let out = rest.split_off_mut(..width).expect("the runs make up the row");
                    match table {
                        Some(table) => read_row(table, ids[column] as usize, out),
                        None => out.copy_from_slice(&dense[column..][..width]),
                    }
                }
            }
        })
    })
}

pub fn constant(e: &Emitter, weight: &str, rows: Rows) -> Kernel {
    let vector = e.tensor(weight).to_f32();
    Box::new(move |context, layout, _| {
        let count = match rows {
            // A token table has beams that belong to no request.
            Rows::Beams => layout.fed.len(),
            _ => context.ranges(rows, layout).last().map_or(0, |rows| rows.end),
        };
        Value::rows_of(Matrix::new(&vector, vector.len()), iter::repeat_n(0, count))
    })
}

pub fn position(e: &Emitter, table: &str, rows: Rows, from_end: bool) -> Kernel {
    let table = e.tensor(table).clone();
    Box::new(move |context, layout, _| {
        if rows == Rows::Beams {
            return look_up(&table, layout.positions.iter().map(|&position| position as usize));
        }
        let positions = context.all_computed(rows).flat_map(|own| {
            let len = own.end;
            own.map(move |i| if from_end { len - 1 - i } else { i })
        });
        look_up(&table, Vec::from_iter(positions).into_iter())
    })
}

pub fn token(e: &Emitter, table: &str) -> Kernel {
    let table = e.tensor(table).clone();
    Box::new(move |_, beams, _| look_up(&table, beams.fed.iter().map(|&token| token as usize)))
}

pub fn join(e: &Emitter, width: usize) -> Kernel {
    let segments = Vec::from_iter(e.artifacts.plan.contract.segments());
    Box::new(move |context, layout, inputs| {
        Value::new(layout.positions.len(), width, |mut out| {
            let (mut read, mut written) = (vec![0; segments.len()], 0);
            for (request, computed) in context.all_computed(Rows::Context).enumerate() {
                let (mut rest, mut token) = (inputs, 0);
                for (&(sequence, tokens), read) in segments.iter().zip(&mut read) {
                    let slots = rest.split_off(..tokens).expect("each token has an input");
                    let rows = sequence.map_or(Rows::Requests, Rows::Sequence);
                    for _ in context.computed(request, rows) {
                        for slot in slots {
                            if computed.contains(&token) {
                                out.row(written).copy_from_slice(slot.matrix().row(*read));
                                written += 1;
                            }
                            token += 1;
                        }
                        *read += 1;
                    }
                }
            }
        })
    })
}

/// `index` is the value's number in the context cache, which also gets the rows that it lacks.
pub fn resume(index: usize, rows: Rows, width: usize) -> Kernel {
    Box::new(move |context, layout, inputs| {
        let (computed, whole) = match rows {
            Rows::Context => (context.ranges(rows, layout), context.tokens.clone()),
            _ => (context.ranges(Rows::Requests, layout), context.ranges(Rows::Requests, layout)),
        };
        let fill = |mut out: MatrixMut| {
            for ((reuse, computed), whole) in context.reuse.iter().zip(computed).zip(&whole) {
                let computed = computed.map(|row| inputs[0].matrix().row(row));
                let rows = whole.clone().zip(reuse.rows(index, width).chain(computed));
                rows.for_each(|(row, floats)| out.row(row).copy_from_slice(floats));
            }
        };
        let value = match context.reuse.iter().any(|reuse| reuse.tokens > 0) {
            true => Value::new(whole[whole.len() - 1].end, width, fill),
            false => inputs[0].slice(0, width),
        };
        for (reuse, whole) in context.reuse.iter().zip(whole) {
            reuse.keep(value.matrix().row_range(whole));
        }
        value
    })
}

/// `rows` are the input's.
pub fn pool(kind: Pooling, rows: Rows) -> Kernel {
    Box::new(move |context, layout, inputs| {
        let (x, ranges) = (inputs[0].matrix(), context.ranges(rows, layout));
        Value::new(ranges.len(), x.cols(), |mut out| {
            for (request, mut rows) in ranges.into_iter().enumerate() {
                if kind == Pooling::Last {
                    rows.start = rows.end - rows.len().min(1);
                }
                mean_of_rows(x.row_range(rows), out.row(request));
            }
        })
    })
}

/// `rows` are the result's.
pub fn repeat(rows: Rows) -> Kernel {
    Box::new(move |context, layout, inputs| {
        let ranges = context.ranges(rows, layout).into_iter().enumerate();
        let requests = ranges.flat_map(|(request, rows)| rows.map(move |_| request));
        Value::rows_of(inputs[0].matrix(), Vec::from_iter(requests).into_iter())
    })
}

pub fn ancestor(step: usize) -> Kernel {
    Box::new(move |_, beams, inputs| {
        let steps = beams.ancestors.len().checked_div(beams.fed.len()).unwrap_or(1);
        let rows = beams.ancestors.chunks(steps).map(|ancestors| ancestors[step] as usize);
        Value::rows_of(inputs[0].matrix(), rows)
    })
}

fn look_up(table: &Tensor, rows: impl ExactSizeIterator<Item = usize>) -> Value {
    Value::new(rows.len(), table.shape[1], |mut out| {
        rows.enumerate().for_each(|(i, row)| read_row(table, row, out.row(i)));
    })
}
