//! The state that every operator's emitter works on: the calls so far, and the live values.

use recogem_contract::{Contract, Rows};
use recogem_engine_stages::{Readers, StageKind, ValueId};

use super::{
    calls::{Addresses, CallList, Class},
    value::Value,
};
use crate::{
    arena::{Arena, Held},
    bucket::Bucket,
    constant::Constant,
    formats::{Format, Formats},
    fused::{Node, Op, Program},
    inputs::{Inputs, List},
    kernels::{
        Call, Matrix, Ptr, Quantized, Squares,
        ops::{self, LiveRows, Positions},
    },
    layout::Columns,
};

pub struct Emitter<'a> {
    pub program: &'a Program,
    pub formats: &'a Formats,
    pub bucket: Bucket<'a>,
    pub at: Addresses<'a>,
    /// Where the batch's upload has each thing.
    pub inputs: Inputs,
    pub arena: Arena,
    /// Whether the current stage's projections are in FP8.
    pub fp8: bool,
    /// The current step's rows. `None` in the context stage.
    pub live: Option<LiveRows>,
    /// The count of the current node's live rows, unless all are.
    count: Option<Ptr>,
    /// Where the context stage resumes cached contexts, those of its outputs that it reads only as
    /// keys and values.
    only_attended: Vec<ValueId>,
    values: Vec<Option<Value>>,
    /// For each value, the reads that are yet to be emitted.
    reads_left: Vec<usize>,
    /// Whether the last large kernel ran from its last rows to its first.
    backwards: bool,
    list: CallList,
}

impl<'a> Emitter<'a> {
    /// `tokens` is the most context tokens of a batch.
    pub fn new(
        program: &'a Program,
        formats: &'a Formats,
        bucket: Bucket<'a>,
        tokens: usize,
        at: Addresses<'a>,
    ) -> Self {
        let readers = Readers::new(program);
        let is_attended = |id: &ValueId| {
            let attends = |node: &&Node| matches!(&node.op, Op::Attention(a) if a.query != *id);
            at.layout.resumes() && readers.of(*id).iter().all(attends)
        };
        Self {
            only_attended: at.layout.context_outputs.keys().copied().filter(is_attended).collect(),
            program,
            formats,
            bucket,
            at,
            inputs: at.layout.inputs(&bucket.plan.contract, tokens),
            arena: Arena::new(at.arena.offset(at.layout.end)),
            fp8: false,
            live: None,
            count: None,
            values: vec![None; program.value_count()],
            reads_left: program.values().map(|value| readers.of(value).len()).collect(),
            backwards: false,
            list: CallList::default(),
        }
    }

    pub fn begin_stage(&mut self, kind: StageKind, live: Option<LiveRows>) {
        (self.fp8, self.live) = (self.bucket.is_fp8(kind), live);
    }

    pub fn begin_node(&mut self, Node { out, op }: &Node) {
        // A join's kernels run over its inputs' rows.
        let has_tokens =
            self.program[*out].shape.rows == Rows::Context && !matches!(op, Op::Join { .. });
        self.count = match self.live {
            // Step 0 has a row for each request.
            Some(live) => (live.step > 0).then(|| live.count()),
            // The last request's tokens end where those that pad the bucket start.
            None => has_tokens.then(|| self.input(self.inputs.spans + 2 * self.bucket.batch - 1)),
        };
    }

    pub fn push(&mut self, class: Class, call: Call) {
        self.push_on_all_rows(class, self.count.into_iter().fold(call, Call::on_live_rows));
    }

    /// Has the call run on dead rows too.
    pub fn push_on_all_rows(&mut self, class: Class, call: Call) {
        self.list.calls.push(call);
        self.list.labels.push((self.live.map(|live| live.step), class));
    }

    /// Marks the end of a node's calls, or of a selection's.
    pub fn end_node(&mut self) {
        self.list.ends.push(self.list.calls.len());
        self.count = None;
    }

    pub fn finish(self) -> CallList {
        CallList { bytes: self.arena.peak(), ..self.list }
    }

    /// Whether the next large kernel runs backwards. Kernels take turns, so that each starts with the
    /// rows that the last one has left in L2.
    pub fn next_direction(&mut self) -> bool {
        self.backwards = !self.backwards;
        self.backwards
    }

    /// Notes a call of cuBLASLt, which we take to run from its first rows to its last.
    pub fn ran_forwards(&mut self) {
        self.backwards = false;
    }

    pub fn contract(&self) -> &'a Contract {
        &self.bucket.plan.contract
    }

    pub fn constant(&self, constant: Constant) -> Ptr {
        (self.at.constant)(constant)
    }

    pub fn blas_workspace(&self) -> Ptr {
        self.at.arena.offset(self.at.layout.blas)
    }

    /// The address of a word of the batch's upload.
    pub fn input(&self, word: usize) -> Ptr {
        self.at.arena.offset(4 * word)
    }

    pub fn list(&self, list: List) -> Ptr {
        self.input(self.inputs.lists[&list].start)
    }

    /// The rows of each request's context, among the keys that the current stage attends to.
    pub fn key_spans(&self) -> Ptr {
        let whole = self.live.is_some() || self.at.layout.resumes();
        self.input(if whole { self.inputs.step_spans } else { self.inputs.spans })
    }

    /// Each request's rows in the current stage.
    pub fn spans(&self) -> Ptr {
        self.live.map_or(self.input(self.inputs.spans), |live| live.spans())
    }

    /// Where the current stage's tokens or beams stand.
    pub fn positions(&self) -> Positions {
        match self.live {
            None => Positions::Listed(self.list(List::Positions(Rows::Context))),
            Some(live) => Positions::After {
                requests: live.requests(),
                spans: self.key_spans(),
                step: live.step + usize::from(!self.program.starts_in_context),
            },
        }
    }

    pub fn step_rows(&self) -> LiveRows {
        self.live.expect("the planner keeps beams out of the context stage")
    }

    /// Each beam's ancestors in the `earlier` steps before this one.
    pub fn ancestors(&self, earlier: usize) -> (Ptr, usize) {
        self.step_rows().ancestors(self.step_rows().step - earlier)
    }

    /// Whether a row must get the same bits in every bucket, since the context cache may keep it.
    pub fn is_invariant(&self) -> bool {
        self.live.is_none() && self.at.layout.cached.is_some()
    }
}

/// Values. A value's memory is free once its last reader has dropped what `read` gave it.
impl Emitter<'_> {
    /// Gives a value its memory, and adds the formats that its own kernel did not write.
    pub fn define(&mut self, id: ValueId, mut value: Value) {
        if let Some(out) = self.context_output(id).filter(|out| **out != value.matrix()) {
            let copy = ops::Activate { input: value.matrix(), out: *out, ..Default::default() };
            self.push(Class::Other, copy.call());
            value.bf16 = Some(out);
        }
        if let Some((out, rows)) = self.resumed_output(id)
            && self.at.layout.context_outputs[&id].width == out.width
            && value.matrix() != out
        {
            let (input, destinations) = (value.matrix(), Some(rows));
            let copy = ops::Activate { input, out, destinations, ..Default::default() };
            self.push(Class::Other, copy.call());
        }
        let format = self.formats.of(id);
        let (squares, fp8) =
            (format.squares && value.squares.is_none(), format.fp8 && value.fp8.is_none());
        if squares || fp8 {
            let Matrix { rows, width, .. } = value.matrix();
            let (squares, fp8) = self.prepared(rows, width, Format { squares, fp8, ..format });
            let call =
                ops::prepare(value.matrix(), squares.as_deref().copied(), fp8.as_deref().copied());
            self.push(Class::Other, call);
            (value.squares, value.fp8) = (value.squares.or(squares), value.fp8.or(fp8));
        }
        self.values[id.index()] = Some(value);
    }

    /// After a value's last read, the caller holds the only share in its memory.
    pub fn read(&mut self, id: ValueId) -> Value {
        let (left, slot) = (&mut self.reads_left[id.index()], &mut self.values[id.index()]);
        *left = left.saturating_sub(1);
        if *left == 0 { slot.take() } else { slot.clone() }.expect("a value precedes its readers")
    }

    pub fn read_matrix(&mut self, id: ValueId) -> Held<Matrix> {
        self.read(id).into_matrix()
    }

    /// The memory for a node's result: that of `input`, if it is given and nothing else reads it.
    pub fn result(&self, id: ValueId, input: Option<&Held<Matrix>>) -> Held<Matrix> {
        let reused = || input.filter(|input| input.is_last()).cloned();
        let fresh = || self.matrix(self.rows(id), self.program.width(id));
        self.context_output(id).or_else(reused).unwrap_or_else(fresh)
    }

    /// Where a value is if the context stage leaves it for the steps, row for row.
    pub fn context_output(&self, id: ValueId) -> Option<Held<Matrix>> {
        let stored = self.stored(id, self.rows(id)).filter(|_| self.resumed_output(id).is_none());
        stored.map(Held::fixed)
    }

    /// For an output of the running context stage that also has rows from the cache: all its rows,
    /// and the list of those that the computed ones go to.
    pub fn resumed_output(&self, id: ValueId) -> Option<(Matrix, Ptr)> {
        let resumed = self.live.is_none() && self.at.layout.resumes();
        let all = self.stored(id, self.contract().max_batch * self.contract().max_context());
        let all = all.filter(|_| resumed && self.program[id].shape.rows == Rows::Context)?;
        Some((all, self.list(List::OutputRows)))
    }

    /// [`Emitter::resumed_output`], if nothing needs the computed rows by themselves.
    pub fn resumed_only(&self, id: ValueId) -> Option<(Matrix, Ptr)> {
        self.resumed_output(id).filter(|_| self.only_attended.contains(&id))
    }

    fn stored(&self, id: ValueId, rows: usize) -> Option<Matrix> {
        let Columns { offset, width, start } = *self.at.layout.context_outputs.get(&id)?;
        let whole = Matrix::new(self.at.arena.offset(offset), rows, width);
        Some(whole.columns(start, self.program.width(id)))
    }

    fn rows(&self, id: ValueId) -> usize {
        match self.program[id].shape.rows {
            Rows::Sequence(index) => self.inputs.sequences[index].rows,
            Rows::Context => self.inputs.tokens,
            Rows::Requests => self.bucket.batch,
            // Before any step, there is one beam for each request.
            Rows::Beams => self.bucket.beams(self.live.map_or(0, |live| live.step)),
        }
    }

    pub fn matrix(&self, rows: usize, width: usize) -> Held<Matrix> {
        self.arena.take(Matrix::bytes(rows, width), |ptr| Matrix::new(ptr, rows, width))
    }

    pub fn quantized(&self, rows: usize, width: usize, span: usize) -> Held<Quantized> {
        let view = |ptr| Quantized { ptr, rows, width, span };
        self.arena.take(Quantized::bytes(rows, width, span), view)
    }

    /// If `format` has them.
    pub fn squares(&self, rows: usize, parts: usize, format: Format) -> Option<Held<Squares>> {
        let (Format { squares, sums, .. }, bytes) =
            (format, Squares::bytes(rows, parts, format.sums));
        squares.then(|| self.arena.take(bytes, |ptr| Squares { ptr, parts, sums }))
    }

    /// Memory for the other formats of a matrix, as a kernel writes them that holds whole rows.
    pub fn prepared(
        &self,
        rows: usize,
        width: usize,
        format: Format,
    ) -> (Option<Held<Squares>>, Option<Held<Quantized>>) {
        let squares = self.squares(rows, 1, format);
        (squares, format.fp8.then(|| self.quantized(rows, width, Quantized::whole(width))))
    }
}
