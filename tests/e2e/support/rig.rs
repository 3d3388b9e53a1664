//! Running one test on every route and engine.

use std::{process::Command, sync::Arc};

use gpuferry_client::{
    Buffer, Completion, Copier, Device, Engine, FileRef, Route, Transfer, blocking::Client,
};

use super::{cuda, daemon::Daemon, skip};

/// Where a test's buffers are, and how their bytes travel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Shared,
    Staged,
    Gds,
    /// These two are staged by the client.
    Heap,
    GpuPool,
}

pub struct Rig {
    pub client: Client,
    pub daemon: Daemon,
    pub memory: Memory,
    pub engine: Engine,
}

impl Rig {
    /// `None`, having said why, if this machine cannot run it. An unspecified engine is the daemon's choice.
    pub fn new(memory: Memory, engine: Engine, adjust: impl FnOnce(&mut Command)) -> Option<Self> {
        if !matches!(memory, Memory::Shared | Memory::Heap) && cuda::gpus().is_empty() {
            skip(cuda::NO_GPU);
            return None;
        }
        let daemon = Daemon::with(|serve| {
            adjust(serve.args((engine == Engine::Threads).then_some("--engine=threads")))
        });
        let client = daemon.client();
        let described = client.as_async().daemon();
        let mut missing = Some(described.engine_reason.clone())
            .filter(|why| !why.is_empty() && engine != Engine::Unspecified);
        let rig = Self { client, daemon, memory, engine: described.engine() };
        if memory == Memory::Gds && !cuda::on_double() {
            let probe = rig
                .client
                .run(rig.read(rig.daemon.put("probe", &[0; 4096])).segment(0, &rig.buffer(&[0; 4096])));
            std::fs::remove_file(rig.daemon.path("probe")).unwrap();
            missing = missing.or(probe
                .err()
                .filter(|error| error.errno() == libc::EOPNOTSUPP)
                .map(|error| error.to_string()));
        }
        missing.map(|why| skip(&why)).is_none().then_some(rig)
    }

    /// The same memory and engine, on a filesystem of its own.
    pub fn remounted(&self, mount: &str) -> Self {
        let daemon = Daemon::on_mount(Some(mount), |serve| _ = serve.args(["--engine", self.engine.name()]));
        Self { client: daemon.client(), daemon, memory: self.memory, engine: self.engine }
    }

    pub fn buffer(&self, bytes: &[u8]) -> Buffer {
        let buffer = match self.memory {
            Memory::Shared => Buffer::new(Device::Host, bytes.len()).unwrap(),
            Memory::Staged | Memory::Gds => Buffer::new(Device::Gpu(0), bytes.len()).unwrap(),
            Memory::Heap => return bytes.to_vec().into(),
            Memory::GpuPool => {
                Arc::new(cuda::Allocation::new(bytes.len().max(1), false)).part(0, bytes.len())
            }
        };
        buffer.copy_from(0, bytes).unwrap();
        buffer
    }

    pub fn route(&self) -> Route {
        match self.memory {
            Memory::Staged => Route::Staged,
            Memory::Gds => Route::Gds,
            _ => Route::Host,
        }
    }

    pub fn read(&self, file: impl Into<FileRef>) -> Transfer {
        Transfer::read(file).route(self.route())
    }

    pub fn write(&self, file: impl Into<FileRef>) -> Transfer {
        Transfer::write(file).route(self.route())
    }

    /// Runs a transfer that must succeed, on this rig's route and engine.
    #[track_caller]
    pub fn run(&self, transfer: Transfer) -> Completion {
        let done = self.client.run(transfer).unwrap();
        if done.bytes > 0 {
            let engine = if self.memory == Memory::Gds { Engine::Cufile } else { self.engine };
            assert_eq!((done.route, done.engine), (self.route(), engine), "{}", done.reason);
            let copier = match self.memory {
                Memory::Shared | Memory::Heap => None,
                Memory::Staged | Memory::Gds => Some(Copier::Daemon),
                Memory::GpuPool => Some(Copier::Client),
            };
            assert_eq!(done.copied_by, copier);
            assert_eq!(
                done.reason.contains("staged by the client"),
                matches!(self.memory, Memory::Heap | Memory::GpuPool)
            );
        }
        done
    }
}

/// A rig for each kind of memory that this machine can run, on the daemon's choice of engine.
pub fn rigs(memories: &[Memory], adjust: impl Fn(&mut Command)) -> impl Iterator<Item = Rig> {
    memories.iter().filter_map(move |&memory| Rig::new(memory, Engine::Unspecified, &adjust))
}

/// Makes a module of tests, one for each route and engine, of each function that takes a [`Rig`].
macro_rules! on_every_route {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            on_every_route!(@ $test: host_io_uring Shared IoUring, host_threads Shared Threads,
                staged_io_uring Staged IoUring, staged_threads Staged Threads,
                gds_io_uring Gds IoUring, gds_threads Gds Threads,
                heap Heap IoUring, gpu_pool GpuPool Unspecified);
        }
    )*};
    (@ $test:ident: $($name:ident $memory:ident $engine:ident),*) => {$(
        #[test]
        fn $name() {
            use $crate::support::rig::{Memory, Rig};
            if let Some(rig) = Rig::new(Memory::$memory, gpuferry_client::Engine::$engine, |_| {}) {
                super::$test(&rig);
            }
        }
    )*};
}
