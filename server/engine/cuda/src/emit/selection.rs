//! The selection that follows each step's head, and turns its logits into the next step's beams.

use recogem_contract::{Real, Softmax};
use recogem_engine_stages::StageKind;

use super::{calls::Class, emitter::Emitter, value::Value};
use crate::{
    arena::Held,
    backpointers,
    catalog::CatalogArray,
    constant::Constant,
    inputs::first_beams_shape,
    kernels::{
        Ptr,
        ops::{Beams, Boosts, Children, LiveRows, NextStep, Parts, Selection},
    },
    layout::Layout,
};

/// The beams of step 0 and their rows, which are part of the batch's upload.
pub fn first_beams(e: &Emitter) -> Held<(Beams, LiveRows)> {
    let penalises_repeats = e.at.layout.repetition_bits.words(e.bucket.flow) > 0;
    let beams = Beams {
        ptr: e.input(e.inputs.beams),
        echo: e.contract().reads_tokens && penalises_repeats,
        ..first_beams_shape(e.contract())
    };
    let [header, table] = e.inputs.live.map(|word| e.input(word));
    Held::fixed((beams, LiveRows { header, table, step: 0 }))
}

/// Memory for [`Selection::keys`].
pub fn keys(e: &Emitter) -> Held<(Ptr, usize)> {
    let earlier = &e.bucket.flow.steps[..e.bucket.flow.steps.len() - 1];
    let widest = earlier.iter().map(|step| step.survivors).max().unwrap_or(0);
    e.arena.take(4 * earlier.len() * e.bucket.batch * widest, |ptr| (ptr, widest))
}

/// Memory for the survivors of `beams` and for their rows, unless they are the results.
fn next_step(e: &Emitter, beams: Beams) -> Option<Held<(Beams, LiveRows)>> {
    let (step, header) = (beams.step + 1, *e.at.layout.live_headers.get(beams.step)?);
    let beams = Beams { step, ..beams };
    let live = LiveRows { header: e.at.arena.offset(header), table: Ptr::default(), step };
    let bytes = 4 * e.bucket.batch * e.bucket.flow.steps.get(step)?.rows * beams.words();
    Some(e.arena.take(bytes + 4 * e.bucket.beams(step) * live.words(), |ptr| {
        (Beams { ptr, ..beams }, LiveRows { table: ptr.offset(bytes), ..live })
    }))
}

/// Returns the next step's beams and rows, if there is a next step.
pub fn select(
    e: &mut Emitter,
    kind: StageKind,
    beams: Beams,
    logits: Value,
    keys: (Ptr, usize),
) -> Option<Held<(Beams, LiveRows)>> {
    let (plan, flow, next) = (e.bucket.plan, e.bucket.flow, next_step(e, beams));
    let (level, step) = (plan.contract.levels.get(beams.step), beams.step);
    let later = (step + 1..plan.contract.levels.len()).filter(|_| flow.constrain);
    let firsts = later.map(|level| e.constant(Constant::Catalog(CatalogArray::FirstEdges(level))));
    let firsts = Vec::from_iter(firsts);
    let words = |words| e.constant(Constant::Words(words));
    let selection = Selection {
        logits: logits.matrix(),
        summaries: logits.summaries.as_deref().copied(),
        beams,
        live: e.step_rows(),
        requests: e.bucket.batch,
        rows: flow.steps[step].rows,
        kept: flow.steps[step].survivors,
        codes: level.map_or(1, |level| level.codes),
        children: children(e, kind, &firsts),
        legal: flow.softmax == Softmax::Legal,
        columns: plan.columns(flow, step).map(words),
        tokens: level.and_then(|level| level.tokens.clone()).map(words),
        suffix: (words(flow.suffix.clone()), flow.suffix.len()),
        parts: parts(e, step),
        rules: e.input(e.inputs.rules),
        lists: e.at.arena.offset(e.at.layout.lists),
        kept_before: backpointers::before(flow, step),
        next: next.as_deref().map(|&(beams, live)| NextStep {
            beams: beams.ptr,
            live,
            rows: e.bucket.rows(live.step),
        }),
        outputs: (
            e.at.arena.offset(e.at.layout.output),
            Layout::output_words_of(&plan.contract, flow),
        ),
        keys,
        scratch: Ptr::default(),
    };
    let scratch = e.arena.bytes(selection.scratch_bytes());
    for call in (Selection { scratch: *scratch, ..selection }).calls(e.bucket.target) {
        e.push(Class::Selection, call);
    }
    e.end_node();
    next
}

/// Where a beam's candidates come from. A stage that only scores has none.
fn children<'a>(e: &Emitter, kind: StageKind, firsts: &'a [Ptr]) -> Children<'a> {
    let StageKind::Search { step } = kind else { return Children::All { next_codes: 0 } };
    let (flow, next) = (e.bucket.flow, e.contract().levels.get(step + 1));
    if !flow.constrain {
        return Children::All { next_codes: next.map_or(0, |level| level.codes) };
    }
    let array = |array| e.constant(Constant::Catalog(array));
    Children::Catalog {
        codes: array(CatalogArray::EdgeCodes(step)),
        ranks: array(CatalogArray::EdgeRanks(step)),
        boosts: flow.boost.clone().map(|boost| Boosts {
            edges: array(CatalogArray::EdgeBoosts(step, boost.clone())),
            items: array(CatalogArray::ItemBoosts(boost.clone())),
            tree: array(CatalogArray::BoostTree(boost)),
        }),
        firsts,
    }
}

fn parts(e: &Emitter, step: usize) -> Parts {
    let (flow, first_words) = (e.bucket.flow, &e.at.layout.repetition_bits.first);
    let recogem_contract::Parts {
        temperature,
        weight,
        repetition_penalty,
        boost,
        sample,
        max_children,
        sibling_penalty,
        quota,
        margin,
        top_p,
    } = flow.steps[step].parts;
    let unless = |neutral: Real, value: Real| (value != neutral).then(|| value.get());
    let earlier_boost = flow.steps[..step].last().map_or(0.0, |step| step.parts.boost.get());
    Parts {
        temperature: unless(Real::ONE, temperature),
        weight: unless(Real::ONE, weight),
        repetition: unless(Real::ONE, repetition_penalty)
            .map(|penalty| (penalty, first_words[step.min(first_words.len() - 1)])),
        boost: flow.boost.as_ref().map(|_| (boost.get(), earlier_boost)),
        sample,
        max_children,
        sibling_penalty: unless(Real::ZERO, sibling_penalty),
        quota: quota.map(|quota| (quota, flow.steps[quota.depth].rows)),
        margin: margin.map(Real::get),
        top_p: top_p.map(Real::get),
    }
}
