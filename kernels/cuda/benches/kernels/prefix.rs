//! Attention over the SID prefix, beside the two designs that it replaces: flash attention with a
//! sequence for each beam, and copying the survivors' keys and values at each step.

use recogem_kernels_cuda::{Call, Matrix, Operand, Ptr, ops::*};
use serde_json::json;

use crate::{Line, random, rig::Rig};

const BEAM: usize = 512;

/// Buffers for the largest case. Smaller cases use the start of each.
struct Buffers {
    queries: Ptr,
    keys: Ptr,
    values: Ptr,
    out: Ptr,
}

#[derive(Clone, Copy)]
struct Case {
    rows: usize,
    heads: usize,
    head_dim: usize,
    /// Its own position included.
    prefix: usize,
}

impl Buffers {
    fn new(rig: &Rig, rows: usize, width: usize, prefix: usize) -> Self {
        let [queries, keys, values, out] =
            [1, prefix, prefix, 1].map(|slabs| random(rig, slabs * rows, width, 1.0).ptr);
        Self { queries, keys, values, out }
    }
}

impl Case {
    fn matrix(self, ptr: Ptr, rows: usize) -> Matrix {
        Matrix::new(ptr, rows, self.heads * self.head_dim)
    }

    fn line(self, ways: impl IntoIterator<Item = (&'static str, Vec<Call>)>) -> Line {
        let Self { rows, heads, head_dim, prefix } = self;
        Line {
            shape: json!({"rows": rows, "heads": heads, "head_dim": head_dim, "prefix": prefix}),
            ways: ways.into_iter().map(|(label, calls)| (label.into(), calls)).collect(),
        }
    }

    /// Each step's keys and values, one step after another.
    fn steps(self, buffers: &Buffers) -> Vec<(Matrix, Matrix)> {
        let bytes = Matrix::bytes(self.rows, self.heads * self.head_dim);
        let slab = |ptr: Ptr, step: usize| self.matrix(ptr.offset(step * bytes), self.rows);
        (0..self.prefix)
            .map(|step| (slab(buffers.keys, step), slab(buffers.values, step)))
            .collect()
    }

    /// `ancestor` gives a row's row in an earlier step.
    fn row_tiled(
        self,
        rig: &Rig,
        buffers: &Buffers,
        steps: Vec<(Matrix, Matrix)>,
        ancestor: impl Fn(usize, usize) -> usize,
    ) -> Call {
        let table =
            (0..self.rows * self.prefix).map(|i| ancestor(i / self.prefix, i % self.prefix));
        let prefix = Prefix {
            queries: self.matrix(buffers.queries, self.rows),
            head_dim: self.head_dim,
            scale: (self.head_dim as f32).powf(-0.5),
            steps,
            ancestors: (words(rig, table), self.prefix),
            context: None,
            bias: None,
            activation: None,
            window: None,
            backwards: false,
            out: Operand::Bf16(self.matrix(buffers.out, self.rows)),
        };
        prefix.call()
    }

    /// Each beam is a request with one query, and its prefix is its context.
    fn flash(self, rig: &Rig, buffers: &Buffers) -> Call {
        let attention = Attention {
            projection: None,
            queries: self.matrix(buffers.queries, self.rows),
            kind: Queries::Beams(1),
            keys: self.matrix(buffers.keys, self.rows * self.prefix),
            values: self.matrix(buffers.values, self.rows * self.prefix),
            head_dim: self.head_dim,
            scale: (self.head_dim as f32).powf(-0.5),
            spans: words(rig, (0..self.rows).flat_map(|r| [r, r + 1]).map(|r| r * self.prefix)),
            query_spans: words(rig, (0..self.rows).flat_map(|r| [r, r + 1])),
            batch: self.rows,
            runs: 1,
            max_len: self.prefix,
            bias: None,
            after: 0,
            activation: None,
            window: None,
            normalizers: None,
            backwards: false,
            out: Operand::Bf16(self.matrix(buffers.out, self.rows)),
        };
        attention.call(rig.target.portable())
    }
}

fn words(rig: &Rig, values: impl Iterator<Item = usize>) -> Ptr {
    rig.raw(&Vec::from_iter(values.map(|value| value as u32)))
}

/// The shapes of the paper's figure 18, in which no two beams share a position.
pub fn prefix(rig: &Rig) -> Vec<Line> {
    let (buffers, mut lines) = (Buffers::new(rig, 16384, 64 * 64, 8), Vec::new());
    for (heads, rows) in [32, 64].into_iter().flat_map(|h| [4096, 8192, 16384].map(|r| (h, r))) {
        for prefix in [1, 2, 3, 4, 8] {
            let case = Case { rows, heads, head_dim: 64, prefix };
            let ours = case.row_tiled(rig, &buffers, case.steps(&buffers), |row, _| row);
            lines.push(
                case.line([("row-tiled", vec![ours]), ("flash", vec![case.flash(rig, &buffers)])]),
            );
        }
    }
    lines
}

/// One layer of `lazy-0.2b` and of `lazy-4b-moe`, at each batch size and step.
pub fn state(rig: &Rig) -> Vec<Line> {
    let (most, mut lines) = (32 * BEAM, Vec::new());
    let buffers = Buffers::new(rig, most, 11 * 128, 4);
    let [active, standby] = [(); 2].map(|()| random(rig, most, 2 * 3 * 11 * 128, 1.0).ptr);
    // Better beams have more children, and all descend from their request's one row of step 0.
    let rank = || rig.below(BEAM) * rig.below(BEAM) / BEAM;
    let parents = Vec::from_iter((0..most).map(|row| row / BEAM * BEAM + rank()));
    let index = Index::Listed(words(rig, parents.iter().copied()), 1);
    for (heads, head_dim, levels) in [(14, 64, 4), (11, 128, 3)] {
        for (batch, prefix) in (0..6).flat_map(|power| (1..=levels).map(move |p| (1 << power, p))) {
            let case = Case { rows: batch * BEAM, heads, head_dim, prefix };
            let (width, earlier) = (heads * head_dim, prefix - 1);
            let ancestor = |row, step| match step {
                0 => row / BEAM,
                _ => (step..earlier).fold(row, |row, _| parents[row]),
            };
            let shared = case.row_tiled(rig, &buffers, case.steps(&buffers), ancestor);

            let [table, copied] =
                [active, standby].map(|ptr| Matrix::new(ptr, case.rows, 2 * earlier * width));
            let part = |i| copied.columns(i * width, width);
            let steps = (0..earlier).map(|step| (part(2 * step), part(2 * step + 1)));
            let steps = steps.chain(case.steps(&buffers).pop()).collect();
            let copy = (earlier > 0).then(|| gather(&[Lookup { table, index }], copied));
            let copying =
                copy.into_iter().chain([case.row_tiled(rig, &buffers, steps, |row, _| row)]);
            lines.push(case.line([
                ("ancestors", vec![shared]),
                ("copying", copying.collect()),
                ("flash", vec![case.flash(rig, &buffers)]),
            ]));
        }
    }
    lines
}
