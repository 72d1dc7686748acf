//! The whole way from a plan to calls, for every flow and bucket: passes, then emitting.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashSet},
};

use rayon::prelude::*;
use recogem_contract::{Flow, Plan};
use recogem_engine::{Error, benchmark::BatchSize};
use recogem_engine_stages::StageKind;

use crate::{
    bucket::{Bucket, Size},
    constant::Constant,
    emit::{self, Addresses, CallList},
    fused::Program,
    kernels::{
        Call, Kernel, Ptr, Target,
        ops::{Attention, CopyBlocks, PackedMask},
    },
    layout::Layout,
    limits, passes,
    upload::possible_calls,
};

/// One flow's calls, in the order of the layout's buckets.
///
/// The context and the steps are separate CUDA graphs, so m context sizes and n batch sizes need m + n
/// captures, not m × n.
pub struct Schedule<T = CallList> {
    pub context: Vec<T>,
    pub steps: Vec<T>,
}

/// Makes the calls of any bucket.
#[derive(Clone, Copy)]
pub struct Lowering<'a> {
    pub plan: &'a Plan,
    /// From [`passes::prepare`].
    pub program: &'a Program,
    pub target: Target,
    pub at: Addresses<'a>,
}

impl Lowering<'_> {
    pub fn schedules(self) -> Vec<Schedule> {
        let layout = self.at.layout;
        let schedule = |flow| Schedule {
            context: self.context(flow, &layout.tokens),
            steps: layout.sizes(flow).into_iter().map(|size| self.steps(flow, size)).collect(),
        };
        self.plan.contract.flows.iter().map(schedule).collect()
    }

    /// The context stage for each of these numbers of tokens, of any number of requests.
    pub fn context(self, flow: &Flow, tokens: &[usize]) -> Vec<CallList> {
        let Self { plan, target, at, .. } = self;
        let bucket = Bucket { plan, flow, target, batch: plan.contract.max_batch, width: 1 };
        let mut program = self.program.only(|kind| kind == StageKind::Context);
        let formats = passes::optimize(&mut program, bucket);
        tokens.iter().map(|&tokens| emit::context(&program, &formats, bucket, tokens, at)).collect()
    }

    pub fn steps(self, flow: &Flow, Size { requests, width }: Size) -> CallList {
        let Self { plan, target, at, .. } = self;
        let bucket = Bucket { plan, flow, target, batch: requests, width };
        let mut program =
            self.program.only(|kind| kind.step().is_some_and(|s| s < flow.steps.len()));
        let formats = passes::optimize(&mut program, bucket);
        emit::steps(&program, &formats, bucket, at)
    }
}

/// What a contract needs on a card, found by making its calls for null addresses.
pub struct Requirements {
    pub program: Program,
    pub layout: Layout,
    /// Whether the layout was limited to no sizes.
    pub has_all_buckets: bool,
    pub kernels: BTreeSet<Kernel>,
    /// The kernels that are launched if no call is tuned.
    pub first_kernels: BTreeSet<Kernel>,
    pub constants: HashSet<Constant>,
    /// Bytes of working memory.
    pub arena: usize,
    /// For each flow, how many rows take as long as the launches and weights of a pass over its steps.
    pub pass_rows: Vec<f32>,
}

/// About what a launch takes besides its work, as the FLOPs of that time on an H100.
const LAUNCH_FLOPS: f64 = 2e9;
/// Reading a step's weights takes about as long as running so many rows through them.
const WEIGHT_ROWS: f64 = 200.0;

/// See [`Requirements::pass_rows`].
fn pass_rows(lowering: Lowering, flow: &Flow) -> f32 {
    let requests = lowering.plan.contract.max_batch;
    let calls = lowering.steps(flow, Size { requests, width: usize::MAX }).calls;
    let rows = requests * flow.steps.iter().map(|step| step.rows).sum::<usize>();
    let per_row = calls.iter().map(|call| call.work().flops).sum::<f64>() / rows as f64;
    (calls.len() as f64 * LAUNCH_FLOPS / per_row + WEIGHT_ROWS * flow.steps.len() as f64) as f32
}

impl Requirements {
    /// See [`Layout::only`] for `sizes`.
    pub fn of(plan: &Plan, target: Target, sizes: &[BatchSize]) -> Result<Self, Error> {
        let program = passes::prepare(plan);
        limits::check(&plan.contract, &program, target).map_err(Error::Unsupported)?;
        let layout = Layout::new(plan, &program, target).only(sizes);
        // A deep model's calls would take much memory, so each list is dropped once it is counted.
        let of_bucket = |(flow, part): (&Flow, Part)| {
            let constants = RefCell::new(HashSet::new());
            let constant = &|constant| {
                constants.borrow_mut().insert(constant);
                Ptr::default()
            };
            let at = Addresses { layout: &layout, arena: Ptr::default(), constant };
            let lowering = Lowering { plan, program: &program, target, at };
            let lists = match part {
                Part::Context(tokens) => lowering.context(flow, tokens),
                Part::Steps(size) => vec![lowering.steps(flow, size)],
            };
            let bytes = lists.iter().map(|list| list.bytes).max().unwrap_or(0);
            let mut usage = Usage { constants: constants.into_inner(), bytes, ..Usage::default() };
            lists.iter().try_for_each(|list| usage.count(&list.calls, target)).map(|()| usage)
        };
        let contexts = || layout.tokens.chunks(CONTEXTS_AT_ONCE).map(Part::Context);
        let parts = |flow| layout.sizes(flow).into_iter().map(Part::Steps).chain(contexts());
        let buckets = plan.contract.flows.iter().flat_map(|f| parts(f).map(move |part| (f, part)));
        let mut usage = Vec::from_iter(buckets)
            .into_par_iter()
            .map(of_bucket)
            .try_reduce(Usage::default, |a, b| Ok(a.union(b)))?;
        let uploads = Vec::from_iter(usage.constants.iter().flat_map(|constant| match constant {
            Constant::Weight(weight) => possible_calls(weight, &plan.contract),
            _ => vec![],
        }));
        let copies = layout.cached.map(|_| CopyBlocks::default().call());
        let constrains = plan.contract.flows.iter().any(|flow| flow.constrain);
        let masks = constrains.then(|| PackedMask(1).unpack(Ptr::default(), Ptr::default()));
        usage.count(&Vec::from_iter(uploads.into_iter().chain(copies).chain(masks)), target)?;
        let Usage { kernels, first_kernels, constants, bytes } = usage;
        let at =
            Addresses { layout: &layout, arena: Ptr::default(), constant: &|_| Ptr::default() };
        let lowering = Lowering { plan, program: &program, target, at };
        let pass_rows = plan.contract.flows.iter().map(|flow| pass_rows(lowering, flow)).collect();
        let (arena, has_all_buckets) =
            (layout.end + bytes + Attention::LEAST_ALLOCATION, sizes.is_empty());
        Ok(Self {
            arena,
            has_all_buckets,
            pass_rows,
            program,
            layout,
            kernels,
            first_kernels,
            constants,
        })
    }
}

/// Some of a flow's buckets, which one thread lowers.
enum Part<'a> {
    Context(&'a [usize]),
    Steps(Size),
}

/// Buckets of tokens share their passes, so a thread takes several.
const CONTEXTS_AT_ONCE: usize = 6;

/// The part of [`Requirements`] that some lists of calls account for.
#[derive(Default)]
struct Usage {
    kernels: BTreeSet<Kernel>,
    first_kernels: BTreeSet<Kernel>,
    constants: HashSet<Constant>,
    /// The most that one list uses of the arena, after the layout's end.
    bytes: usize,
}

impl Usage {
    /// Adds the calls' kernels, or refuses a call that the target could not launch.
    fn count(&mut self, calls: &[Call], target: Target) -> Result<(), Error> {
        // Most calls repeat an earlier layer's kernel, so few are cloned.
        let add = |set: &mut BTreeSet<Kernel>, kernel: &Kernel| {
            if !set.contains(kernel) {
                set.insert(kernel.clone());
            }
        };
        for call in calls {
            call.check(target).map_err(Error::Unsupported)?;
            call.kernels().for_each(|kernel| add(&mut self.kernels, kernel));
            call.first_kernel().into_iter().for_each(|kernel| add(&mut self.first_kernels, kernel));
        }
        Ok(())
    }

    fn union(mut self, other: Self) -> Self {
        self.kernels.extend(other.kernels);
        self.first_kernels.extend(other.first_kernels);
        self.constants.extend(other.constants);
        Self { bytes: self.bytes.max(other.bytes), ..self }
    }
}

/// The kernels that staging a plan loads.
pub fn kernels(plan: &Plan, target: Target) -> Result<Vec<Kernel>, Error> {
    kernels_for(plan, target, &[])
}

/// The kernels that [`recogem_engine::benchmark::BenchDevice::stage_for`] loads.
pub fn kernels_for(plan: &Plan, target: Target, sizes: &[BatchSize]) -> Result<Vec<Kernel>, Error> {
    Ok(Vec::from_iter(Requirements::of(plan, target, sizes)?.kernels))
}
