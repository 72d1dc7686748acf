//! Work for a stream, as data.

use std::{fmt, slice};

use crate::{
    BlasGemm, Operand, Ptr, Target, Work,
    layout::{Expected, Layout, OnDevice, device_struct},
    tile_map::TileMap,
};

#[derive(Debug, Clone)]
pub enum Call {
    Kernel(Launch),
    Blas(BlasGemm),
    /// Kernels and cuBLASLt calls that do one job together. They run on dead rows too.
    Sequence(Vec<Call>),
    /// Ways to do one job. The first is a kernel, and the likeliest to be fastest.
    /// [`crate::Stream::tune`] picks one.
    Choice(Vec<Call>),
}

impl Call {
    pub(crate) fn among(ways: impl IntoIterator<Item = Call>) -> Self {
        let mut ways = Vec::from_iter(ways);
        if ways.len() == 1 { ways.remove(0) } else { Call::Choice(ways) }
    }

    /// Those of the ways that the target can launch. If there is none, the last, for its error.
    pub(crate) fn among_fitting(ways: impl IntoIterator<Item = Call>, target: Target) -> Self {
        let (fitting, mut rest): (Vec<_>, Vec<_>) =
            ways.into_iter().partition(|way| way.check(target).is_ok());
        if fitting.is_empty() { rest.pop().expect("there is a way") } else { Self::among(fitting) }
    }

    fn ways(&self) -> &[Call] {
        if let Call::Choice(ways) = self { ways } else { slice::from_ref(self) }
    }

    fn parts(&self) -> &[Call] {
        if let Call::Sequence(parts) = self { parts } else { slice::from_ref(self) }
    }

    fn launches(&self) -> impl Iterator<Item = &Launch> {
        let parts = self.ways().iter().flat_map(Call::parts);
        parts.filter_map(|part| if let Call::Kernel(launch) = part { Some(launch) } else { None })
    }

    /// The kernels that it may launch.
    pub fn kernels(&self) -> impl Iterator<Item = &Kernel> {
        self.launches().map(|launch| &launch.kernel)
    }

    /// The one that it launches if it is never tuned.
    pub fn first_kernel(&self) -> Option<&Kernel> {
        self.kernels().next()
    }

    /// Refuses a call that the target could not launch.
    pub fn check(&self, target: Target) -> Result<(), String> {
        self.launches().try_for_each(|launch| launch.check(target))
    }

    /// Lets the call leave out its rows from the `u32` at `count` on, if its kernel can.
    pub fn on_live_rows(mut self, count: Ptr) -> Self {
        let ways = match &mut self {
            Call::Choice(ways) => ways,
            only => slice::from_mut(only),
        };
        let args = ways.iter_mut().flat_map(|way| match way {
            Call::Kernel(launch) => &mut launch.args[..],
            _ => &mut [],
        });
        for arg in args {
            if let Arg::Bytes(bytes, layout) = arg
                && (*layout == RowCount::LAYOUT
                    || layout.members().next().is_some_and(|first| first.2 == RowCount::LAYOUT))
            {
                count.write(&mut bytes[..Ptr::LAYOUT.size]);
            }
        }
        self
    }

    /// Equal for calls that do the same work at any addresses.
    pub fn shape(&self) -> String {
        if let Call::Blas(gemm) = self {
            return format!("{:?}", gemm.shape());
        }
        let of = |way: &Launch| format!("{} {:?} {};", way.kernel, way.grid, way.work.flops);
        self.launches().map(of).collect()
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Call::Kernel(launch) => launch.kernel.fmt(f),
            Call::Blas(gemm) => write!(f, "cuBLASLt N={} K={}", gemm.columns(), gemm.w.width()),
            Call::Sequence(parts) => {
                f.write_str(&Vec::from_iter(parts.iter().map(Call::to_string)).join(", "))
            }
            Call::Choice(ways) => ways[0].fmt(f),
        }
    }
}

/// A source file with its shape filled in.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kernel {
    pub name: &'static str,
    pub(crate) shape: Vec<(&'static str, usize)>,
    /// Bytes of dynamic shared memory.
    pub shared: usize,
    /// The size of a block, once it is part of a call.
    pub threads: usize,
    /// Bytes of static shared memory at most, if the kernel has dynamic shared memory too.
    pub(crate) static_shared: usize,
    pub(crate) source: &'static str,
    /// The text of `generated.cuh`, for a kernel that constants alone do not settle.
    pub(crate) generated: String,
    pub(crate) expected: Expected,
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name)?;
        self.shape
            .iter()
            .filter(|(_, value)| *value != 0)
            .try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}

/// The kernel of that name in `ops`, with these constants.
macro_rules! kernel {
    ($name:literal $(, $constant:ident = $value:expr)* $(,)?) => {
        $crate::Kernel {
            name: $name,
            shape: vec![$((stringify!($constant), $value as usize)),*],
            shared: 0,
            threads: 0,
            static_shared: 0,
            source: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/ops/", $name, ".cu")),
            generated: String::new(),
            expected: Default::default(),
        }
    };
}
pub(crate) use kernel;

impl Kernel {
    pub(crate) fn shared(self, bytes: usize) -> Self {
        Self { shared: bytes, ..self }
    }

    pub(crate) fn constant(&self, name: &str) -> usize {
        self.shape.iter().find(|(key, _)| *key == name).map_or(0, |(_, value)| *value)
    }

    /// Has the compiler check that these constant expressions have these values.
    pub(crate) fn expecting(
        mut self,
        values: impl IntoIterator<Item = (&'static str, usize)>,
    ) -> Self {
        self.expected.values.extend(values);
        self
    }

    pub(crate) fn launch(mut self, grid: [usize; 3], threads: usize, args: Vec<Arg>) -> Call {
        self.expected.parameters = args.iter().map(Arg::layout).collect();
        self.threads = threads;
        Call::Kernel(Launch { kernel: self, grid, args, work: Work::default() })
    }

    /// Launches at least `threads` threads, in blocks of 256.
    pub(crate) fn spread(self, threads: usize, args: Vec<Arg>) -> Call {
        self.launch([threads.div_ceil(256), 1, 1], 256, args)
    }
}

#[derive(Debug, Clone)]
pub struct Launch {
    pub(crate) kernel: Kernel,
    pub(crate) grid: [usize; 3],
    pub(crate) args: Vec<Arg>,
    pub(crate) work: Work,
}

impl Launch {
    /// The most blocks along each axis of a grid, on every architecture.
    const MAX_GRID: [usize; 3] = [(1 << 31) - 1, 65_535, 65_535];

    fn check(&self, target: Target) -> Result<(), String> {
        let Self { kernel: Kernel { name, shared, static_shared, .. }, grid, .. } = self;
        let (needed, most) = (shared + static_shared, target.capabilities.shared_bytes);
        if needed > most {
            return Err(format!(
                "the `{name}` kernel needs {} KiB of shared memory, but the card has {} KiB; use a \
                 CPU or another card",
                needed.div_ceil(1024),
                most / 1024
            ));
        }
        match grid.iter().zip(Self::MAX_GRID).find(|&(&blocks, most)| blocks > most) {
            None => Ok(()),
            Some((blocks, most)) => Err(format!(
                "the `{name}` kernel needs {blocks} blocks along one axis, but CUDA allows {most}; \
                 lower `max_batch` or `beam`"
            )),
        }
    }
}

device_struct! {
    pub(crate) struct RowCount {
        count: Option<Ptr>,
        all: usize,
    }
}

/// The argument that gives a kernel its number of rows, which [`Call::on_live_rows`] can lower. It
/// may also be the first member of an argument.
pub(crate) fn row_count(all: usize) -> RowCount {
    RowCount { count: None, all }
}

#[derive(Debug, Clone)]
pub(crate) enum Arg {
    Bytes(Vec<u8>, Layout),
    Map(TileMap),
}

/// A kernel's arguments, in order.
macro_rules! args {
    ($($value:expr),* $(,)?) => { vec![$($crate::call::Arg::from($value)),*] };
}
pub(crate) use args;

impl<T: OnDevice> From<T> for Arg {
    fn from(value: T) -> Self {
        let mut bytes = vec![0; T::LAYOUT.size];
        value.write(&mut bytes);
        Arg::Bytes(bytes, T::LAYOUT)
    }
}

impl From<Operand> for Arg {
    fn from(operand: Operand) -> Self {
        match operand {
            Operand::Bf16(matrix) => matrix.into(),
            Operand::Fp8(quantized) => quantized.into(),
        }
    }
}

impl From<TileMap> for Arg {
    fn from(map: TileMap) -> Self {
        Arg::Map(map)
    }
}

impl Arg {
    /// A struct that holds only an array of these.
    pub fn array<T: OnDevice>(values: &[T]) -> Self {
        let layout = Layout::array(const { &T::LAYOUT }, values.len());
        let mut bytes = vec![0; layout.size];
        values
            .iter()
            .zip(bytes.chunks_mut(T::LAYOUT.size))
            .for_each(|(value, out)| value.write(out));
        Arg::Bytes(bytes, layout)
    }

    fn layout(&self) -> Layout {
        match self {
            Arg::Bytes(_, layout) => *layout,
            Arg::Map(_) => TileMap::LAYOUT,
        }
    }
}
