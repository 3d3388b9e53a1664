//! The GPUs in use, and when the daemon holds a context on each.

mod gds;
mod refusals;

use std::{
    collections::HashMap,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

pub use gds::{GdsUse, GdsVerdicts};
use gpuferry_gpu::{Context, Uuid, cufile::CuFile};
use gpuferry_os::topology::Topology;
use gpuferry_proto::{Error, GpuContext};
use parking_lot::Mutex;
pub use refusals::Importer;
use refusals::Refusals;

use super::release::OnRelease;
use crate::base::{Deferred, FATAL_GPU_ERROR, Result, Workers, gpu_error};

/// A GPU stays open this long after its last use, so that a script's next command finds its context.
pub const LINGER: Duration = Duration::from_secs(1);

type OnOpen = Box<dyn Fn(&OpenGpu) -> Result<()> + Send + Sync>;

pub struct Gpus {
    policy: GpuContext,
    on_open: OnOpen,
    /// A lock for each GPU, since making a context takes a good part of a second.
    open: Mutex<HashMap<Uuid, Arc<Mutex<Weak<Gpu>>>>>,
    /// The GPUs that were opened at the start, and stay open.
    kept: Mutex<Vec<Arc<Gpu>>>,
    refusals: Refusals,
    pub gds: Arc<GdsVerdicts>,
}

/// A GPU in use, closed on its own threads when its last user drops it.
pub type Gpu = Deferred<OpenGpu>;

pub struct OpenGpu {
    /// A unique id of this opening of the GPU.
    pub serial: u64,
    /// Its UUID as text.
    pub name: Arc<str>,
    /// For calls into CUDA and cuFile that are not I/O.
    pub workers: Workers,
    /// Runs on one of `workers`, before cuFile and the context are closed.
    pub on_release: OnRelease,
    cufile: OnceLock<Result<CuFile>>,
    pub gds: Arc<GdsVerdicts>,
    pub context: Context,
}

impl Gpus {
    /// `on_open` runs each time that a GPU is opened, before its first use. It may block.
    pub fn new(policy: GpuContext, on_open: impl Fn(&OpenGpu) -> Result<()> + Send + Sync + 'static) -> Self {
        let (open, kept, refusals, gds) = Default::default();
        Self { policy, on_open: Box::new(on_open), open, kept, refusals, gds }
    }

    /// Fails if the operator has forbidden contexts.
    pub fn check_allowed(&self) -> Result<()> {
        if self.policy == GpuContext::Never {
            let why = "its gpu_context is set to never; set that to first_use for the staged and gds routes";
            return Err(Error::new(libc::EOPNOTSUPP, why));
        }
        Ok(())
    }

    /// A GPU that the daemon may use. This blocks.
    pub fn find(&self, uuid: Uuid) -> Result<gpuferry_gpu::Gpu> {
        self.check_allowed()?;
        gpuferry_gpu::Gpu::by_uuid(uuid).map_err(gpu_error)
    }

    /// Whether a GPU has a context, or is getting one.
    pub fn is_open(&self, uuid: Uuid) -> bool {
        let entry = self.open.lock().get(&uuid).cloned();
        entry.is_some_and(|entry| entry.try_lock().is_none_or(|gpu| gpu.strong_count() > 0))
    }

    /// Opens a GPU unless it is open. This blocks.
    fn get(&self, uuid: Uuid) -> Result<Arc<Gpu>> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let device = self.find(uuid)?;
        let entry = self.open.lock().entry(uuid).or_default().clone();
        let mut entry = entry.lock();
        if let Some(gpu) = entry.upgrade() {
            return Ok(gpu);
        }
        let context = Context::new(device).map_err(gpu_error)?;
        let workers = Workers::new("ferry-gpu", 4);
        let gpu = OpenGpu {
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            name: uuid.to_string().into(),
            workers: workers.clone(),
            on_release: OnRelease::default(),
            cufile: OnceLock::new(),
            gds: self.gds.clone(),
            context,
        };
        (self.on_open)(&gpu)?;
        let gpu = Arc::new(workers.defer(gpu));
        tracing::info!(gpu = %uuid, "opened");
        *entry = Arc::downgrade(&gpu);
        Ok(gpu)
    }

    /// Opens a GPU and runs an import on it, unless that would make a context for a job whose imports
    /// the driver refuses. This blocks.
    pub fn import<T>(
        &self,
        importer @ (_, uuid, _): Importer,
        import: impl FnOnce(&Context) -> gpuferry_gpu::Result<T>,
    ) -> Result<(Arc<Gpu>, T)> {
        if let Some(error) = self.refusals.expected(importer, Instant::now()).filter(|_| !self.is_open(uuid))
        {
            return Err(error);
        }
        let gpu = self.get(uuid)?;
        let mut error = match import(&gpu.context) {
            Ok(imported) => {
                self.refusals.clear(importer);
                return Ok((gpu, imported));
            }
            Err(error) => gpu_error(error),
        };
        if error.errno == libc::EIO && FATAL_GPU_ERROR.get().is_none() {
            error.message =
                format!("the driver refuses the import, as it may between users or containers ({error})");
            if self.refusals.add(importer, &error, Instant::now()) {
                tracing::info!(gpu = %uuid, "{error}");
                // The GPU stays open for a moment, so that the job's retry needs no new context.
                gpu.workers.clone().spawn(move || drop((thread::sleep(LINGER), gpu)));
            }
        }
        Err(error)
    }

    /// Opens the GPUs of a NUMA node, or else all, with cuFile, and keeps them open. This blocks.
    pub fn keep_open(&self, node: Option<u32>) -> gpuferry_gpu::Result<()> {
        let host = Topology::of_host();
        let is_local = |gpu: &gpuferry_gpu::Gpu| {
            let own = gpu.pci_address().ok().and_then(|address| host.pci_node(&address));
            node.zip(own).is_none_or(|(node, own)| node == own)
        };
        for device in gpuferry_gpu::Gpu::all()?.into_iter().filter(is_local) {
            match self.get(device.uuid()) {
                Ok(gpu) => {
                    let _ = gpu.cufile();
                    self.kept.lock().push(gpu);
                }
                Err(error) => {
                    tracing::warn!(gpu = %device.uuid(), "cannot open the GPU before its first use, which will try again: {error}; run `gpuferry doctor`")
                }
            }
        }
        Ok(())
    }

    /// Closes the GPUs that `keep_open` opened.
    pub fn stop(&self) {
        self.kept.lock().clear();
    }
}

impl OpenGpu {
    /// Whether `cufile` would return at once.
    pub fn has_tried_cufile(&self) -> bool {
        self.cufile.get().is_some()
    }

    /// cuFile, or why there is no real GPUDirect Storage. The first call blocks.
    pub fn cufile(&self) -> Result<CuFile> {
        self.cufile.get_or_init(|| self.gds.open_cufile(&self.context)).clone()
    }
}

impl Drop for OpenGpu {
    fn drop(&mut self) {
        tracing::info!(gpu = %self.name, "closed");
    }
}
