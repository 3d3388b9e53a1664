//! Checks each daemon's own privileges and limits, which differ from this process's.

use std::time::Duration;

use anyhow::Result;
use gpuferry_client::{Options, blocking::Client, proto};
use gpuferry_gpu::{CUFILE_VARIABLE, cufile};
use gpuferry_os::{socket::RUN_DIRECTORY, text::printable, topology::Topology};
use indicatif::HumanBytes;

use super::host::{FABRIC_REMEDY, Gpu, STUB_REMEDY};
use super::report::{Finding, Report, nodes};
use crate::{connect::Daemon, print};

/// With a lower memlock limit, the daemon cannot register the buffers of ordinary jobs.
const AMPLE_MEMLOCK: u64 = 16 << 30;

/// Returns a client that uses all the daemons, as a job's would, and the folders that they serve.
pub fn check(
    report: &mut Report,
    daemon: &Daemon,
    gpus: &[Gpu],
) -> Result<Option<(Client, Vec<proto::Folder>)>> {
    let mut options = daemon.options()?;
    (options.reconnect, options.strict) = (Duration::ZERO, false);
    let (sockets, mut answered) = (options.sockets(), Vec::new());
    for socket in &sockets {
        let mut own = options.clone();
        own.socket = Some(socket.clone());
        if let Some(client) = connect(report, own) {
            answered.push(check_one(report, &client, gpus, sockets.len() > 1)?);
        }
    }
    if sockets.is_empty() {
        report.add(Finding::warning(
            "daemon",
            format!("none is running under {RUN_DIRECTORY}, so each job starts its own, and they do not share drives fairly"),
            "install the package, or start `gpuferry serve`; in a container, mount that directory",
        ));
    } else if answered.is_empty() {
        return Ok(None);
    } else if options.socket.is_none() {
        check_coverage(report, &answered);
    }
    let Some(client) = connect(report, options) else { return Ok(None) };
    if sockets.is_empty() {
        check_one(report, &client, gpus, false)?;
    }
    let mut folders = Vec::from_iter(answered.into_iter().flat_map(|daemon| daemon.folders));
    folders.sort_by(|a, b| a.name.cmp(&b.name));
    folders.dedup_by(|a, b| a.name == b.name);
    Ok(Some((client, folders)))
}

fn connect(report: &mut Report, options: Options) -> Option<Client> {
    let failed = |error: gpuferry_client::Error| match error.errno() {
        libc::EACCES => {
            Finding::failure("permissions", error, "join the socket's group, which `ls -l` shows")
        }
        _ => Finding::failure("daemon", error, "see `systemctl status 'gpuferry@*'`, or the daemon's log"),
    };
    Client::connect_with(options).map_err(|error| report.add(failed(error))).ok()
}

fn check_one(report: &mut Report, client: &Client, gpus: &[Gpu], has_peers: bool) -> Result<proto::Daemon> {
    let described = client.describe()?;
    let (daemon, client) = (described.daemon.clone().unwrap_or_default(), client.as_async());
    let name =
        if client.is_private() { "a private daemon".into() } else { printable(client.socket()).to_string() };
    let node = daemon.numa_node.map_or("not bound to a node".into(), |node| format!("on node {node}"));
    let summary = format!("{name}: pid {}, {node}, version {}", daemon.pid, daemon.version);
    report.add(if daemon.version == print::VERSION {
        Finding::ok("daemon", summary)
    } else {
        let remedy = "its version differs from this command's; after an upgrade, restart the daemon";
        Finding::warning("daemon", summary, remedy)
    });

    report.add(match (daemon.engine(), daemon.engine_reason.rsplit_once("; ")) {
        (proto::Engine::IoUring, _) => Finding::ok("io_uring", "it is in use"),
        (_, Some((why, remedy))) => Finding::warning("io_uring", why, remedy),
        _ => Finding::warning(
            "io_uring",
            "the threads engine was asked for, which is slower",
            "set the engine to auto",
        ),
    });
    report.add(match daemon.memlock_bytes {
        None => Finding::ok("memlock", "no limit"),
        Some(limit @ AMPLE_MEMLOCK..) => Finding::ok("memlock", HumanBytes(limit)),
        Some(limit) => Finding::warning(
            "memlock",
            format!(
                "the daemon may pin only {}, so larger buffers are pinned again for each I/O",
                HumanBytes(limit)
            ),
            "set LimitMEMLOCK=infinity in its unit, or `ulimit -l unlimited` before it starts",
        ),
    });
    if !client.is_private() {
        report.add(match daemon.acts_as_callers {
            true => Finding::ok("permissions", "the daemon acts as each client's user"),
            false => Finding::warning(
                "permissions",
                "the daemon cannot act as other users, who therefore get no FOLDER: paths and no atomic writes",
                "give it CAP_SETUID and CAP_SETGID, as the packaged unit does",
            ),
        });
    }
    if has_peers && !daemon.has_peer_directory {
        let remedy = "run all daemons as one user, with one peer_directory that they may write";
        report.add(Finding::warning("sharing", "this daemon does not coordinate with the others", remedy));
    }
    check_gpus(report, &described, gpus);
    Ok(daemon)
}

/// The daemon has its own user, environment and sandbox, so it may find other libraries than this process.
fn check_gpus(report: &mut Report, described: &proto::DescribeResponse, gpus: &[Gpu]) {
    let reason = |route| described.routes.iter().find(|it| it.route() == route).map_or("", |it| &it.reason);
    let (why, policy) = (reason(proto::Route::Staged), described.daemon.as_ref().map(|it| it.gpu_context()));
    if policy == Some(proto::GpuContext::Never) {
        return report.add(Finding::ok(
            "context",
            "the daemon never creates a CUDA context, so clients do all the copying",
        ));
    }
    if why == gpuferry_gpu::Error::NotReady.to_string() {
        return report.add(Finding::failure("fabric", format!("it waits, since {why}"), FABRIC_REMEDY));
    }
    for gpu in gpus.iter().filter(|gpu| described.gpus.iter().all(|seen| seen.uuid != gpu.uuid)) {
        report.add(Finding::warning(
            "driver",
            format!(
                "the daemon does not see GPU {}, so clients copy to and from it themselves ({why})",
                gpu.ordinal
            ),
            "let its user open /dev/nvidia*, unset CUDA_VISIBLE_DEVICES for it, and restart it",
        ));
    }
    let Some(libraries) = &described.libraries else { return };
    let message = match policy {
        Some(proto::GpuContext::Start) => "the daemon holds one on each of its GPUs",
        _ => "the daemon makes one at a GPU's first import",
    };
    report.add(Finding::ok("context", message));
    if !libraries.stub.is_empty() {
        let message = format!("the daemon has passed over the toolkit's stub, found as {}", libraries.stub);
        report.add(Finding::warning("driver", message, STUB_REMEDY));
    }
    if libraries.cufile.is_empty() {
        let example = cufile::library_path().ok().filter(|path| path.is_absolute());
        let path = example.map_or("PATH".into(), |path| path.display().to_string());
        let remedy = format!(
            "install libcufile, or set {CUFILE_VARIABLE}={path} for the daemon (`systemctl edit gpuferry@.service`), and restart it"
        );
        let message = "the daemon finds no cuFile, so it has no gds route";
        return report.add(Finding::warning("cufile", message, remedy));
    }
    report.add(Finding::ok("cufile", format!("the daemon uses {}", libraries.cufile)));
    if libraries.kernel_symbols_are_hidden {
        report.add(Finding::warning(
            "p2pdma",
            "the daemon cannot read /proc/kallsyms, where cuFile looks for P2PDMA, so GDS may need nvidia-fs",
            "set ProtectKernelTunables=no in its unit; in a container, do not mask that file",
        ));
    }
}

fn check_coverage(report: &mut Report, daemons: &[proto::Daemon]) {
    let host = Topology::of_host();
    let with_cpus = Vec::from_iter(host.nodes().into_iter().filter(|&node| !host.cpus(node).is_empty()));
    let lacks_daemon = |node: &u32| daemons.iter().all(|daemon| daemon.numa_node != Some(*node));
    match &Vec::from_iter(with_cpus.iter().copied().filter(lacks_daemon))[..] {
        _ if with_cpus.len() < 2 => {}
        [] => report.add(Finding::ok("placement", format!("{} have a daemon each", nodes(&with_cpus)))),
        uncovered => report.add(Finding::warning(
            "placement",
            format!("no daemon answers on {}, so transfers there cross between nodes", nodes(uncovered)),
            "run `systemctl restart gpuferry`, or `gpuferry serve --numa-node N` for each",
        )),
    }
    if daemons.windows(2).any(|pair| pair[0].folders != pair[1].folders) {
        let remedy = "give them one configuration, and run `systemctl reload gpuferry`";
        report.add(Finding::warning("placement", "the daemons serve different folders", remedy));
    }
}
