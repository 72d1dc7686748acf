//! A card, and the kernels loaded on it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use cudarc::{
    driver::{
        CudaContext, CudaFunction, DriverError,
        sys::{self, CUmemPool_attribute::*},
    },
    nvrtc::Ptx,
};
use parking_lot::{Mutex, RwLock};
use rayon::prelude::*;

use crate::{Call, Error, Kernel, KernelCache, Stream, Target, blas::Blas, driver, old_calls};

/// Shared by captures. Synchronizing a context fails every capture in it, and [`Gpu`]s may share one.
pub(crate) static CAPTURES: RwLock<()> = RwLock::new(());

pub struct Gpu {
    pub(crate) context: Arc<CudaContext>,
    pub(crate) blas: Blas,
    /// For each shape of [`Call::Choice`] that was timed, its fastest way.
    pub(crate) chosen: Mutex<HashMap<String, usize>>,
    functions: RwLock<BTreeMap<Kernel, CudaFunction>>,
    pub target: Target,
    pub name: String,
}

/// Gives the pool's spare memory back, for whatever else in the process uses the card.
impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: trimming releases only memory that no allocation uses.
        let trim = |pool| unsafe { sys::cuMemPoolTrimTo(pool, 0) };
        let _alone = CAPTURES.write();
        // A free takes effect once its stream has reached it.
        let _ = self.context.synchronize().ok().and_then(|()| pool(&self.context).ok()?).map(trim);
    }
}

impl Gpu {
    /// Opens a card by its number among those that are visible.
    pub fn open(card: usize) -> Result<Arc<Self>, Error> {
        Self::open_with(card, CudaContext::new)
    }

    /// The same in a context of its own, for a process where another library uses the primary one.
    /// CUDA refuses to synchronize a context while any of its streams is captured, so that
    /// library's synchronizations and our stagings would fail each other.
    pub fn open_as_guest(card: usize) -> Result<Arc<Self>, Error> {
        Self::open_with(card, old_calls::own_context)
    }

    fn open_with(
        card: usize,
        context: fn(usize) -> Result<Arc<CudaContext>, DriverError>,
    ) -> Result<Arc<Self>, Error> {
        let target = driver::target(card)?;
        let context = context(card)?;
        if let Some(pool) = pool(&context)? {
            // By default the pool unmaps what was freed whenever a stream is waited for, which would
            // put the end of an old version on a batch's path.
            let (threshold, mut keep_all) = (CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
            // SAFETY: the attribute is a `u64`, which the driver only reads.
            unsafe { sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut keep_all).cast()) }
                .result()?;
        }
        // SAFETY: buffers here are ordered by their streams, not by cudarc's events, which break
        // graph capture.
        unsafe { context.disable_event_tracking() };
        let name = context.name()?;
        Ok(Arc::new(Self {
            context,
            blas: Blas::default(),
            chosen: Mutex::default(),
            functions: RwLock::default(),
            target,
            name,
        }))
    }

    /// An `urgent` stream's blocks are scheduled ahead of the others'.
    pub fn stream(self: &Arc<Self>, urgent: bool) -> Result<Stream, Error> {
        Ok(Stream {
            raw: self.context.new_stream_with_priority(-i32::from(urgent))?,
            gpu: self.clone(),
        })
    }

    /// Free and total bytes.
    pub fn memory(&self) -> Result<(usize, usize), Error> {
        let (free, total) = self.context.mem_get_info()?;
        let Some(pool) = pool(&self.context)? else { return Ok((free, total)) };
        let pooled = |attribute| {
            let mut bytes = 0u64;
            // SAFETY: both attributes are a `u64`.
            unsafe { sys::cuMemPoolGetAttribute(pool, attribute, (&raw mut bytes).cast()) }
                .result()?;
            Ok::<_, Error>(bytes as usize)
        };
        let spare = pooled(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?
            .saturating_sub(pooled(CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?);
        Ok((free + spare, total))
    }

    pub fn has(&self, kernel: &Kernel) -> bool {
        self.functions.read().contains_key(kernel)
    }

    /// Loads the kernels that are not loaded yet, from `cached` by their key, from `disk`, or
    /// else by compiling them. Returns how many it compiled.
    pub fn load(
        &self,
        kernels: &BTreeSet<Kernel>,
        cached: &HashMap<String, &[u8]>,
        disk: &KernelCache,
    ) -> Result<usize, Error> {
        let missing: Vec<_> = kernels.iter().filter(|k| !self.has(k)).collect();
        let load = |kernel: &Kernel| {
            let open = |cubin| {
                self.context.load_module(Ptx::from_binary(cubin))?.load_function(kernel.name)
            };
            let published = cached.get(&kernel.key(self.target));
            let (function, compiled) = match published.and_then(|cubin| open(cubin.to_vec()).ok()) {
                Some(function) => (function, false),
                None => {
                    let (cubin, compiled) = disk.cubin(kernel, self.target)?;
                    (open(cubin)?, compiled)
                }
            };
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            function.set_attribute(limit, kernel.shared as i32)?;
            self.functions.write().insert(kernel.clone(), function);
            Ok(usize::from(compiled))
        };
        // A pool of its own, so that compiling never holds up work on the shared one.
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(missing.len().clamp(1, rayon::current_num_threads()));
        let pool = pool.build().map_err(|error| Error::Unavailable(error.to_string()))?;
        let compiled = pool.install(|| missing.into_par_iter().with_max_len(1).map(load).sum());
        if !matches!(compiled, Ok(0)) {
            disk.trim();
        }
        compiled
    }

    /// The call with its choice made.
    pub fn settle(&self, call: &Call) -> Call {
        let Call::Choice(ways) = call else { return call.clone() };
        ways[self.chosen.lock().get(&call.shape()).copied().unwrap_or(0)].clone()
    }

    pub(crate) fn function(&self, kernel: &Kernel) -> Result<sys::CUfunction, Error> {
        let functions = self.functions.read();
        let function = functions
            .get(kernel)
            .ok_or_else(|| Error::Driver(format!("{kernel} is not loaded")))?;
        Ok(function.cu_function())
    }
}

/// Where every buffer comes from. Some vGPUs have no pools, and cudarc then allocates directly.
fn pool(context: &CudaContext) -> Result<Option<sys::CUmemoryPool>, Error> {
    if !context.has_async_alloc() {
        return Ok(None);
    }
    let mut pool = std::ptr::null_mut();
    // SAFETY: the driver only writes the handle, which lasts as long as the device.
    unsafe { sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()) }.result()?;
    Ok(Some(pool))
}
