//! Starting and stopping the daemon.

use std::{
    io,
    net::TcpListener,
    os::fd::OwnedFd,
    path::Path,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use gpuferry_os::{launcher::Launcher, text::printable};
use gpuferry_proto::{self as proto, ferry_server::FerryServer};
use sd_notify::NotifyState;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    time::timeout,
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::listen::{self, Access, SocketFile, Sockets};
use super::listeners::{self, Listener};
use super::service::Service;
use super::stalls::log_stalls;
use super::{accept, http, numa, reload, systemd};
use crate::base::{Config, Events, FATAL_GPU_ERROR, Metrics, StartError, workers};
use crate::dispatch::{Dispatcher, Folders};
use crate::drive::{Drives, Membership};
use crate::engine::{Copiers, memlock_limit};
use crate::resource::{Gpus, Jobs, Ledger, identity};
use crate::session::{SessionContext, SideSockets};

/// Once work in flight has been cancelled, each step of cleaning up gets this long: a drive may be stuck.
const CLEANUP_DEADLINE: Duration = Duration::from_secs(5);

/// What the program around the daemon supplies.
#[derive(Default)]
#[non_exhaustive]
pub struct Launch {
    /// Reported to clients.
    pub version: String,
    /// The read end of a pipe. When it closes, the daemon cancels its work and stops.
    pub parent: Option<OwnedFd>,
    /// Called with the socket's path once clients can connect.
    pub on_ready: Option<OnReady>,
    /// Reads the configuration again, on SIGHUP.
    pub reread: Option<reload::Reread>,
    /// A command that tries CUDA before the daemon does. It exits with [`gpuferry_gpu::NOT_READY_STATUS`] if
    /// the driver is not ready yet.
    pub gpu_probe: Option<Command>,
}

type OnReady = Box<dyn FnOnce(&Path)>;

fn host(error: impl Into<io::Error>) -> StartError {
    StartError::Host(format!("cannot start: {}", error.into()))
}

/// Checks that this process could serve the configuration, without serving it.
pub fn check(config: &Config) -> Result<(), StartError> {
    Access::of(config)?;
    let drives = Arc::new(Drives::new(config, io::pipe().map_err(host)?.1.into(), None, Arc::default()));
    Folders::open(&config.folders, &drives).map(|_| drives.stop())
}

fn join_peers(config: &Config) -> Option<Membership> {
    let directory = config.peer_directory()?;
    let alone = |error: &_| {
        tracing::warn!(
            "cannot use {} ({error}), so drives are shared fairly only within this daemon; run all daemons as one user, or set peer_directory",
            printable(&directory)
        )
    };
    Membership::take(&directory).inspect_err(alone).ok()
}

/// Runs the daemon until SIGTERM or SIGINT.
///
/// It takes over the process: it sets the umask, signal handlers, the time slice and the NUMA binding, and
/// takes the sockets that systemd has passed. So call it once, before starting any thread.
pub fn serve(config: &Config, launch: Launch) -> Result<(), StartError> {
    static HAS_RUN: AtomicBool = AtomicBool::new(false);
    let is_private = launch.parent.is_some();
    let takes_sockets = !is_private && !HAS_RUN.swap(true, Ordering::Relaxed);
    // SAFETY: `HAS_RUN` lets this run only once, and nothing has closed a descriptor yet.
    let passed = if takes_sockets { unsafe { systemd::passed_sockets() } } else { Vec::new() };
    config.numa_node.map(numa::bind).transpose()?;
    // Otherwise a drive stands idle while its next I/O waits for a CPU behind the jobs. A refusal costs only that.
    let _ = gpuferry_os::time_slice::shorten();
    if let Some(command) = launch.gpu_probe {
        let launcher = Launcher::new("ferry-probe", command).map_err(host)?;
        gpuferry_gpu::probe_readiness_with(move || launcher.run());
    }
    // Clients send the permissions of new files with their own umask applied.
    rustix::process::umask(rustix::fs::Mode::empty());
    gpuferry_os::file::raise_open_file_limit();
    let acts_as_callers = identity::can_switch();

    let (lifeline_read, lifeline_write) = io::pipe().map_err(host)?;
    let membership = join_peers(config);
    let has_peer_directory = membership.is_some();
    let jobs =
        Arc::new(Jobs::new(config.jobs_path(has_peer_directory).filter(|_| !is_private), has_peer_directory));
    let drives = Arc::new(Drives::new(config, lifeline_write.into(), membership, jobs.clone()));
    let engine = drives.probe().map_err(StartError::Host)?;
    // A private daemon's client reports the fallback itself.
    if let Some(why) = engine.fallback.as_ref().filter(|_| !is_private) {
        tracing::warn!("{why}");
    }
    if !acts_as_callers && identity::identifies_callers() {
        tracing::info!("without CAP_SETUID and CAP_SETGID, paths are opened only for this daemon's own user");
    }
    let scrapes = config.metrics_address().as_deref().map(http::listen).transpose()?;
    let folders = Folders::open(&config.folders, &drives)?;
    let copiers = Arc::<Copiers>::default();
    let context = Arc::new(SessionContext {
        description: proto::Daemon {
            version: launch.version.clone(),
            pid: std::process::id(),
            numa_node: config.numa_node,
            engine: engine.engine.into(),
            engine_reason: engine.fallback.unwrap_or_default(),
            folders: Vec::new(),
            limits: Some(config.limits.for_clients()),
            accepts_descriptors: config.accept_descriptors,
            accepts_conditions: true,
            shares_reads: !is_private,
            memlock_bytes: memlock_limit(),
            acts_as_callers,
            has_peer_directory,
            gpu_context: config.gpu_context.into(),
        },
        dispatcher: Arc::new(Dispatcher::new(config, drives.clone(), folders, copiers.clone())),
        gpus: Gpus::new(config.gpu_context, move |gpu| copiers.start(gpu)),
        events: Events::new(scrapes.as_ref().map(|_| Metrics::new())),
        ledger: Arc::new(Ledger::new(&config.limits)),
        jobs,
        sessions: Default::default(),
        side_sockets: SideSockets::new(lifeline_read.into()),
        draining: CancellationToken::new(),
        stopped: CancellationToken::new(),
    });
    let operator_group = config.operator_group.map(|group| group.0);
    let service = Service { context: context.clone(), operator_group, tasks: TaskTracker::new() };

    let threads = std::thread::available_parallelism().map_or(1, |cpus| (cpus.get() / 4).clamp(1, 4));
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .max_blocking_threads(4)
        .thread_keep_alive(workers::IDLE_EXIT)
        .thread_name("ferry-grpc")
        .enable_all()
        .build()
        .map_err(host)?;
    let drained = runtime.block_on(async {
        // Signals are handled before the sockets exist, so that no signal leaves their files behind.
        let stop = stop_request(launch.parent, Duration::from_secs(config.drain_seconds.into())).map_err(host)?;
        if let Some(listener) = &scrapes {
            tracing::info!(address = %listener.local_addr().map_err(host)?, "serving metrics");
        }
        let hangups = launch.reread.as_ref().map(|_| signal(SignalKind::hangup())).transpose().map_err(host)?;
        let (sockets, path) = listen::open(config, passed)?;
        let sockets = start_listening(sockets, scrapes, &context).map_err(host)?;
        reload::announce(&context.dispatcher.folders(), &Folders::default());
        if context.description.shares_reads {
            context.dispatcher.shared.turn_on(service.tasks.clone(), context.stopped.clone());
        }
        if let Some((hangups, reread)) = hangups.zip(launch.reread) {
            tokio::spawn(reload::follow(hangups, context.clone(), config.clone(), reread));
        }
        if config.gpu_context == proto::GpuContext::Start {
            tokio::spawn(open_gpus(context.clone()));
        }
        tokio::spawn(log_stalls(context.clone(), Duration::from_secs(config.stall_seconds.get().into())));
        tracing::info!(socket = %printable(&path), engine = %engine.engine, version = %launch.version, "listening");
        launch.on_ready.into_iter().for_each(|ready| ready(&path));
        // A private daemon inherits NOTIFY_SOCKET from its job, and must not report on the job's behalf.
        if !is_private {
            systemd::notify(&[NotifyState::Ready]);
            tokio::spawn(systemd::feed_watchdog(drives.clone()));
        }
        run(service, is_private, sockets, stop).await.map_err(host)
    })?;
    runtime.shutdown_timeout(Duration::from_secs(1));
    if !drained {
        return Err(StartError::Host(
            "stopped with transfers stuck on a drive or a GPU; check the mounts and the kernel's log".into(),
        ));
    }
    context.dispatcher.shared.forget_all();
    context.gpus.stop();
    drives.stop();
    workers::wait_until_idle(Instant::now() + CLEANUP_DEADLINE);
    if let Some(error) = FATAL_GPU_ERROR.get() {
        let message = format!("CUDA cannot recover from this until the daemon is started again: {error}");
        return Err(StartError::Host(message));
    }
    tracing::info!("stopped");
    Ok(())
}

/// The sockets that clients use, once the listeners' thread holds them.
struct Listening {
    grpc: Listener,
    side: Listener,
    alive: OwnedFd,
    files: Vec<SocketFile>,
}

/// Hands every listening socket to the listeners' thread, and starts serving the metrics.
fn start_listening(
    Sockets { grpc, side, files }: Sockets,
    scrapes: Option<TcpListener>,
    context: &Arc<SessionContext>,
) -> io::Result<Listening> {
    let (mut all, alive) =
        listeners::start([grpc, side].into_iter().chain(scrapes.map(Into::into)).collect())?;
    let (grpc, side) = (all.remove(0), all.remove(0));
    if let Some(listener) = all.pop() {
        tokio::spawn(http::serve(listener, context.clone()));
    }
    Ok(Listening { grpc, side, alive, files })
}

/// Opens this node's GPUs ahead of their first use, as soon as they are ready.
async fn open_gpus(context: Arc<SessionContext>) {
    for attempt in 0u64.. {
        let context = context.clone();
        match tokio::task::spawn_blocking(move || context.gpus.keep_open(context.description.numa_node)).await
        {
            Ok(Err(error @ gpuferry_gpu::Error::NotReady)) if attempt == 0 => tracing::warn!("{error}"),
            Ok(Err(gpuferry_gpu::Error::NotReady)) => {}
            Ok(Err(error)) => {
                return tracing::warn!(
                    "cannot open the GPUs before their first use: {error}; run `gpuferry doctor`, or set gpu_context to first_use"
                );
            }
            _ => return,
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

/// Returns a future that resolves when the daemon must stop, to how long work in flight may continue.
fn stop_request(parent: Option<OwnedFd>, drain: Duration) -> io::Result<impl Future<Output = Duration>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // With a handler in place, a write past RLIMIT_FSIZE fails instead of killing the process.
    drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
    let parent = parent.map(gpuferry_os::socket::watch).transpose()?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => drain,
            _ = interrupt.recv() => drain,
            _ = FATAL_GPU_ERROR.wait() => Duration::ZERO,
            Some(_) = async { parent.as_ref()?.readable().await.ok().map(drop) } => Duration::ZERO,
        }
    })
}

/// Serves until told to stop. Returns whether every client's work ended.
async fn run(
    service: Service,
    is_private: bool,
    sockets: Listening,
    stop: impl Future<Output = Duration>,
) -> io::Result<bool> {
    let (context, tasks) = (service.context.clone(), service.tasks.clone());
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<FerryServer<Service>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let ferry = FerryServer::new(service)
        .max_decoding_message_size(context.description.limits.unwrap_or_default().message_bytes as usize);
    let (accepted, connections) = mpsc::channel(1);
    let server = tokio::spawn(
        tonic::transport::Server::builder()
            .initial_connection_window_size(proto::CONNECTION_WINDOW)
            .initial_stream_window_size(proto::STREAM_WINDOW)
            .max_concurrent_streams(16)
            .add_service(ferry)
            .add_service(health_service)
            .add_service(reflection().build_v1().map_err(io::Error::other)?)
            .add_service(reflection().build_v1alpha().map_err(io::Error::other)?)
            .serve_with_incoming_shutdown(
                ReceiverStream::new(connections),
                context.stopped.clone().cancelled_owned(),
            ),
    );
    let drain_time = tokio::select! {
        drain_time = stop => drain_time,
        never = accept::accept(sockets.grpc, &context.ledger, is_private, &accepted) => match never {},
        never = accept::accept_side(sockets.side, sockets.alive, &context) => match never {},
    };

    tracing::info!("stopping");
    if !is_private {
        systemd::notify(&[NotifyState::Stopping]);
    }
    // From here a new daemon can take the socket.
    drop(sockets.files);
    health.set_not_serving::<FerryServer<Service>>().await;
    context.draining.cancel();
    tasks.close();
    let _ = timeout(drain_time, tasks.wait()).await;
    context.stopped.cancel();
    let drained = timeout(CLEANUP_DEADLINE, tasks.wait()).await.is_ok();
    context.events.close();
    // The server gets a moment to deliver the last completions.
    let _ = timeout(Duration::from_millis(500), server).await;
    Ok(drained)
}
