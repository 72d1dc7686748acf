//! Running, capturing and timing calls.

use std::{ffi::c_void, mem, ptr, sync::Arc};

use cudarc::driver::{CudaContext, CudaStream, result, sys};

use crate::{Call, Error, Gpu, Launch, Ptr, call::Arg, gpu::CAPTURES, old_calls::elapsed_ms};

pub struct Stream {
    pub(crate) raw: Arc<CudaStream>,
    pub gpu: Arc<Gpu>,
}

/// Captured calls. It does not keep their buffers alive.
pub struct Graph {
    raw: sys::CUgraphExec,
    context: Arc<CudaContext>,
}

// SAFETY: the driver allows an executable graph on any thread, one at a time, and it is not `Sync`.
unsafe impl Send for Graph {}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and the driver defers the end of a graph that still runs.
        let destroy = |()| unsafe { result::graph::exec_destroy(self.raw) };
        self.context.record_err(self.context.bind_to_thread().and_then(destroy));
    }
}

impl Stream {
    pub fn wait(&self) -> Result<(), Error> {
        Ok(self.raw.synchronize()?)
    }

    /// # Safety
    /// Every view in the calls lies in memory that lives until they have run, and every index that
    /// they read from it is in range.
    pub unsafe fn enqueue(&self, calls: &[Call]) -> Result<(), Error> {
        self.gpu.context.bind_to_thread()?;
        // SAFETY: the caller's promise.
        calls.iter().try_for_each(|call| unsafe {
            match call {
                Call::Kernel(launch) => self.start(launch),
                Call::Sequence(parts) => self.enqueue(parts),
                Call::Choice(_) => self.enqueue(&[self.gpu.settle(call)]),
                Call::Blas(gemm) => self.gpu.blas.run(self, gemm),
            }
        })
    }

    unsafe fn start(&self, Launch { kernel, grid, args, .. }: &Launch) -> Result<(), Error> {
        let maps = args.iter().map(|arg| match arg {
            Arg::Map(map) => map.encode().map(Some),
            Arg::Bytes(..) => Ok(None),
        });
        let maps = maps.collect::<Result<Vec<_>, _>>()?;
        let address = |(arg, map): (&Arg, &Option<sys::CUtensorMap>)| match arg {
            Arg::Bytes(bytes, _) => bytes.as_ptr() as *mut c_void,
            Arg::Map(_) => map.as_ref().map_or(ptr::null(), ptr::from_ref) as *mut c_void,
        };
        let mut params: Vec<_> = args.iter().zip(&maps).map(address).collect();
        // SAFETY: all zeros is the attribute that is ignored.
        let mut attributes: [sys::CUlaunchAttribute; 2] = unsafe { mem::zeroed() };
        if self.gpu.target.capabilities.dependent_launch {
            attributes[0].id =
                sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attributes[0].value.programmaticStreamSerializationAllowed = 1;
        }
        if let blocks @ 2.. = kernel.constant("CLUSTER") as u32 {
            attributes[1].id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            let size = &mut attributes[1].value;
            (size.clusterDim.x, size.clusterDim.y, size.clusterDim.z) = (blocks, 1, 1);
        }
        let config = sys::CUlaunchConfig {
            gridDimX: grid[0] as u32,
            gridDimY: grid[1] as u32,
            gridDimZ: grid[2] as u32,
            blockDimX: kernel.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: kernel.shared as u32,
            hStream: self.raw.cu_stream(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: 2,
        };
        let function = self.gpu.function(kernel)?;
        // SAFETY: compiling the kernel checked these arguments against its parameters.
        let status = unsafe {
            sys::cuLaunchKernelEx(&config, function, params.as_mut_ptr(), ptr::null_mut())
        };
        status
            .result()
            .map_err(|error| Error::Driver(format!("{:?} from launching {kernel}", error.0)))
    }

    /// Records calls without running them, and readies the result on the card.
    pub fn capture(&self, calls: &[Call]) -> Result<Graph, Error> {
        // SAFETY: nothing runs during a capture.
        self.capture_with(|| unsafe { self.enqueue(calls) })
    }

    pub(crate) fn capture_with(
        &self,
        enqueue: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Graph, Error> {
        let (stream, _capturing) = (self.raw.cu_stream(), CAPTURES.read());
        self.raw.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        // SAFETY: the recording is destroyed once, after its last use.
        unsafe {
            let recorded = enqueue();
            let recording = result::stream::end_capture(stream);
            let mut raw = ptr::null_mut();
            let made = recording.and_then(|recording| {
                let made = sys::cuGraphInstantiateWithFlags(&mut raw, recording, 0).result();
                result::graph::destroy(recording).and(made)
            });
            let graph = made.map(|()| Graph { raw, context: self.gpu.context.clone() });
            let graph = recorded.and(graph.map_err(Error::from))?;
            sys::cuGraphUpload(graph.raw, stream).result()?;
            Ok(graph)
        }
    }

    /// # Safety
    /// As for [`Stream::enqueue`] of the graph's calls.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<(), Error> {
        self.gpu.context.bind_to_thread()?;
        // SAFETY: the caller's promise.
        Ok(unsafe { result::graph::launch(graph.raw, self.raw.cu_stream()) }?)
    }

    /// # Safety
    /// `to` has room for the words, which stay as they are until the stream has been waited for.
    pub unsafe fn upload(&self, to: Ptr, words: &[u32]) -> Result<(), Error> {
        self.gpu.context.bind_to_thread()?;
        // SAFETY: the caller's promise.
        Ok(unsafe { result::memcpy_htod_async(to.0, words, self.raw.cu_stream()) }?)
    }

    /// # Safety
    /// Both hold so many bytes, and do not overlap.
    pub unsafe fn copy(&self, to: Ptr, from: Ptr, bytes: usize) -> Result<(), Error> {
        self.gpu.context.bind_to_thread()?;
        // SAFETY: the caller's promise.
        Ok(unsafe { result::memcpy_dtod_async(to.0, from.0, bytes, self.raw.cu_stream()) }?)
    }

    /// Waits for the stream, and fills `words`.
    ///
    /// # Safety
    /// `from` holds that many.
    pub unsafe fn download(&self, words: &mut [u32], from: Ptr) -> Result<(), Error> {
        self.gpu.context.bind_to_thread()?;
        // SAFETY: the caller's promise, and the copy ends before the borrow does.
        unsafe { result::memcpy_dtoh_async(words, from.0, self.raw.cu_stream()) }?;
        self.wait()
    }

    /// Runs `work(0)`, `work(1)` and so on, and returns the milliseconds that each took on the card.
    pub fn time(
        &self,
        count: usize,
        mut work: impl FnMut(usize) -> Result<(), Error>,
    ) -> Result<Vec<f32>, Error> {
        let event = |_| self.gpu.context.new_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
        let marks = (0..=count).map(event).collect::<Result<Vec<_>, _>>()?;
        marks[0].record(&self.raw)?;
        for (i, mark) in marks[1..].iter().enumerate() {
            work(i)?;
            mark.record(&self.raw)?;
        }
        marks.windows(2).map(|pair| Ok(elapsed_ms(&pair[0], &pair[1])?)).collect()
    }
}
