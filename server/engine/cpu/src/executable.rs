//! A program as straight-line code over numbered slots, each freed after its last reader.

use std::{collections::HashMap, ops::Range, sync::Arc};

use recogem_contract::{Contract, Rows};
use recogem_engine::{Query, context_cache::Cached};

use crate::{
    context::{Context, Layout},
    emit::{self, Emitter, Instruction},
    reuse::{Contexts, cached},
    value::Value,
};

/// Instruction i fills slot i.
pub struct Executable {
    instructions: Vec<Instruction>,
    /// For each instruction, the slots that no later one reads.
    frees: Vec<Vec<usize>>,
    /// The context's instructions, then each step's. A step's last result is its head's input.
    stages: Vec<Range<usize>>,
    /// For each slot, whether a later stage reads it.
    carried: Vec<bool>,
    /// For each slot, whether it has a row for each beam. Any other is the same in every run of its step.
    per_beam: Vec<bool>,
    prefills_first_step: bool,
    /// `None` if the program's contexts are not worth keeping.
    cache: Option<(Arc<Contexts>, Cached)>,
}

/// The values of one group's search.
pub struct Slots {
    values: Vec<Option<Value>>,
    /// Whether the values that a step's next run will read outlive their last readers.
    keeps: bool,
}

impl Slots {
    /// Says whether a step may run more than once.
    pub fn keep_for_more_runs(&mut self, keeps: bool) {
        self.keeps = keeps;
    }
}

impl Executable {
    pub fn new(emitter: &Emitter, contexts: Arc<Contexts>) -> Self {
        let program = emitter.program;
        let instructions = emit::instructions(emitter, program.nodes());
        let mut last_readers = HashMap::new();
        for (reader, instruction) in instructions.iter().enumerate() {
            last_readers.extend(instruction.inputs.iter().map(|&slot| (slot, reader)));
        }
        let mut end = 0;
        let stages = Vec::from_iter(program.stages.iter().map(|stage| {
            end += stage.nodes.len();
            end - stage.nodes.len()..end
        }));
        let (mut frees, mut carried) = (vec![Vec::new(); end], vec![false; end]);
        for (slot, reader) in last_readers {
            frees[reader].push(slot);
            carried[slot] =
                stages.iter().any(|stage| stage.contains(&reader) && slot < stage.start);
        }
        let per_beam = program.nodes().map(|node| program[node.out].shape.rows == Rows::Beams);
        Self {
            per_beam: per_beam.collect(),
            instructions,
            frees,
            stages,
            carried,
            prefills_first_step: program.prefills_first_step,
            cache: cached(program).map(|cached| (contexts, cached)),
        }
    }

    /// Runs the context stage, over the tokens that the context cache lacks.
    pub fn encode<'a>(
        &self,
        contract: &'a Contract,
        queries: &'a [&Query],
    ) -> (Context<'a>, Slots) {
        let cache = self.cache.as_ref().map(|(contexts, cached)| (&**contexts, *cached));
        let mut context = Context::new(contract, queries, self.prefills_first_step, cache);
        let mut slots =
            Slots { values: self.instructions.iter().map(|_| None).collect(), keeps: false };
        self.run(0, &context, &context.layout(), &mut slots);
        if let Some((contexts, _)) = cache {
            context.reuse.iter_mut().for_each(|reuse| reuse.finish(contexts));
        }
        (context, slots)
    }

    /// Runs a step, and returns its head's input, unless no beam has a row. If the step has run before,
    /// the new rows of each value that later steps read are appended to the earlier runs' rows.
    pub fn step(
        &self,
        step: usize,
        context: &Context,
        beams: &Layout,
        slots: &mut Slots,
    ) -> Option<Value> {
        if beams.fed.is_empty() {
            return None;
        }
        let stage = self.stages[step + 1].clone();
        let earlier =
            Vec::from_iter(stage.clone().filter(|&slot| self.per_beam[slot]).filter_map(|slot| {
                Some((slot, slots.values[slot].take().filter(|_| self.carried[slot])?))
            }));
        self.run(step + 1, context, beams, slots);
        for (slot, above) in earlier {
            slots.values[slot] = slots.values[slot].as_ref().map(|below| above.stacked_on(below));
        }
        slots.values[stage.end - 1].take()
    }

    /// Drops the beams' values and keeps the context's, so that another search can run on it.
    pub fn forget_steps(&self, slots: &mut Slots) {
        let steps = self.stages[0].end..self.instructions.len();
        steps.filter(|&slot| self.per_beam[slot]).for_each(|slot| slots.values[slot] = None);
    }

    fn run(&self, stage: usize, context: &Context, layout: &Layout, slots: &mut Slots) {
        let Slots { values, keeps } = slots;
        for index in self.stages[stage].clone() {
            if values[index].is_some() {
                continue;
            }
            let Instruction { kernel, inputs } = &self.instructions[index];
            let read = |&slot: &usize| values[slot].as_ref().expect("a slot outlives its readers");
            values[index] =
                Some(kernel(context, layout, &inputs.iter().map(read).collect::<Vec<_>>()));
            let kept = |slot: usize| *keeps && (self.carried[slot] || !self.per_beam[slot]);
            let unread = self.frees[index].iter().filter(|&&slot| !kept(slot));
            unread.for_each(|&slot| values[slot] = None);
        }
    }
}
