//! The GPUs in use. Each has a context only while some client uses it.

mod copier;

use std::{
    collections::HashMap,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use copier::Copier;
pub use copier::CopyOrder;
use gpuferry_gpu::{Context, Uuid, cufile::CuFile};
use gpuferry_proto::Error;
use parking_lot::Mutex;

use crate::{
    Result,
    drive::{Drives, Message},
    gpu_error,
    workers::{Deferred, Workers},
};

const CUFILE_DEADLINE: Duration = Duration::from_secs(20);

/// The error after which CUDA cannot work again in this process.
pub static BROKEN: OnceLock<String> = OnceLock::new();
pub static HAS_BROKEN: tokio::sync::Notify = tokio::sync::Notify::const_new();

/// Whether GPUDirect Storage is real on this host, once that is known. A failure stands until restart.
type Verdict = Arc<Mutex<Option<Result<()>>>>;

pub struct Gpus {
    drives: Arc<Drives>,
    /// A lock for each GPU, since making a context takes a good part of a second.
    open: Mutex<HashMap<Uuid, Arc<Mutex<Weak<Gpu>>>>>,
    gds: Verdict,
    /// Held while cuFile opens, so that a hang is waited for once.
    opening_cufile: Arc<Mutex<()>>,
}

/// A GPU in use, closed on its own threads when its last user lets go.
pub type Gpu = Deferred<OpenGpu>;

pub struct OpenGpu {
    /// Differs each time that a GPU is opened.
    pub serial: u64,
    /// Its UUID as text.
    pub name: Arc<str>,
    /// For calls into CUDA and cuFile that are not I/O.
    pub workers: Workers,
    to_gpu: Copier,
    from_gpu: Copier,
    cufile: OnceLock<Result<CuFile>>,
    gds: Verdict,
    opening_cufile: Arc<Mutex<()>>,
    drives: Arc<Drives>,
    pub context: Context,
}

impl Gpus {
    pub fn new(drives: Arc<Drives>) -> Self {
        Self { drives, open: Mutex::default(), gds: Verdict::default(), opening_cufile: Arc::default() }
    }

    /// Opens a GPU unless it is open. This blocks.
    pub fn get(&self, uuid: Uuid) -> Result<Arc<Gpu>> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let device = gpuferry_gpu::Gpu::by_uuid(uuid).map_err(gpu_error)?;
        let entry = self.open.lock().entry(uuid).or_default().clone();
        let mut entry = entry.lock();
        if let Some(gpu) = entry.upgrade() {
            return Ok(gpu);
        }
        let context = Context::new(device).map_err(gpu_error)?;
        let workers = Workers::new("ferry-gpu", 4);
        let gpu = Arc::new(workers.defer(OpenGpu {
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            name: uuid.to_string().into(),
            workers: workers.clone(),
            to_gpu: Copier::start(&context)?,
            from_gpu: Copier::start(&context)?,
            cufile: OnceLock::new(),
            gds: self.gds.clone(),
            opening_cufile: self.opening_cufile.clone(),
            drives: self.drives.clone(),
            context,
        }));
        tracing::info!(gpu = %uuid, "opened");
        *entry = Arc::downgrade(&gpu);
        Ok(gpu)
    }

    /// Whether GPUDirect Storage is real, if a transfer has found out.
    pub fn gds_verdict(&self) -> Option<Result<()>> {
        self.gds.lock().clone()
    }
}

impl OpenGpu {
    /// The stream for a transfer's direction.
    pub fn copier(&self, write: bool) -> &Copier {
        if write { &self.from_gpu } else { &self.to_gpu }
    }

    /// Whether `cufile` would return at once.
    pub fn has_tried_cufile(&self) -> bool {
        self.cufile.get().is_some()
    }

    /// cuFile, or why there is no real GPUDirect Storage. The first call blocks.
    pub fn cufile(&self) -> Result<CuFile> {
        let open = || {
            let _one_at_a_time = self.opening_cufile.lock();
            self.gds.lock().clone().unwrap_or(Ok(()))?;
            let opened = CuFile::open(&self.context, CUFILE_DEADLINE)
                .map_err(|error| Error { errno: libc::EOPNOTSUPP, ..gpu_error(error) });
            *self.gds.lock() = Some(opened.as_ref().map(drop).map_err(Error::clone));
            opened.inspect_err(|error| tracing::info!("the gds route is not available: {error}"))
        };
        self.cufile.get_or_init(open).clone()
    }
}

impl Drop for OpenGpu {
    fn drop(&mut self) {
        self.drives.broadcast(|| Message::ForgetGpu(self.serial));
        tracing::info!(gpu = %self.name, "closed");
    }
}
