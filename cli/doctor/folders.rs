//! Checks each folder by running transfers on it.

use std::{
    path::PathBuf,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use gpuferry_client::{Device, FileRef, Route, blocking::Client, proto};
use indicatif::HumanBytes;

use super::host::Gpu;
use super::report::{Finding, Report, nodes};
use super::trial::{Outcome, Trial};

/// Enough to show how a transfer would run.
const PROBE_BYTES: usize = 1 << 20;
/// Enough to cycle through every bounce pool, with an unaligned end.
const VERIFY_BYTES: usize = (72 << 20) + 1237;
const STALL_TIMEOUT: Duration = Duration::from_secs(120);

const REPORT_IT: &str = "look at the kernel's and the daemon's logs, and attach this report to a bug";

pub struct Folder {
    place: FileRef,
    default_device: String,
    unavailable: Option<proto::Error>,
}

pub fn list(directories: &[PathBuf], served: &[proto::Folder]) -> Vec<Folder> {
    let plain = |place| Folder { place, default_device: String::new(), unavailable: None };
    let named = |it: &proto::Folder| Folder {
        place: FileRef::in_folder(&it.name, ""),
        default_device: it.default_device.clone(),
        unavailable: it.unavailable.clone(),
    };
    match (directories, served) {
        ([], []) => vec![plain(FileRef::local("."))],
        ([], _) => served.iter().map(named).collect(),
        _ => directories.iter().map(|path| plain(path.into())).collect(),
    }
}

/// Checks one folder on a separate thread, which is abandoned if the drive is stuck.
pub fn check(report: &mut Report, client: &Client, folder: Folder, gpus: &[Gpu], verify: bool) {
    if let Some(error) = folder.unavailable {
        let remedy = "repair its mount; if the folder stays unavailable, reload the daemon";
        return report.add(Finding::failure("folder", error, remedy));
    }
    let (name, client, gpus) = (folder.place.to_string(), client.clone(), gpus.to_vec());
    let (sender, findings) = mpsc::channel();
    let work = move || {
        examine(&client, &folder, &gpus, verify, &|finding| drop(sender.send(finding)));
        // Drop this clone first: the last one waits for a private daemon to exit, and must be the caller's.
        drop(client);
    };
    let remedy = "see `gpuferry status --inflight`, and the kernel's log";
    let stuck = |why| Finding::failure("folder", format!("{name} {why}"), remedy);
    if let Err(error) = thread::Builder::new().spawn(work) {
        return report.add(stuck(format!("cannot be checked: {error}")));
    }
    loop {
        match findings.recv_timeout(STALL_TIMEOUT) {
            Ok(finding) => report.add(finding),
            Err(RecvTimeoutError::Timeout) => {
                return report.add(stuck(format!("did not answer in {STALL_TIMEOUT:?}")));
            }
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

fn examine(client: &Client, folder: &Folder, gpus: &[Gpu], verify: bool, add: &dyn Fn(Finding)) {
    let name = &folder.place;
    let failed =
        |error| Finding::failure("folder", format!("{name}: {error:#}"), "check the path and its mount");
    let trial = match Trial::new(client, name, if verify { VERIFY_BYTES } else { PROBE_BYTES }) {
        Ok(trial) => trial,
        Err(error) => return add(failed(error)),
    };
    let remedy = "run this as a user who may write there, or name a subdirectory that this one may";
    let limited = |message: String| Finding::warning("permissions", message, remedy);
    add(match &trial.unwritable {
        None => Finding::ok("folder", format!("{name} can be written")),
        Some(why) if trial.has_file() => limited(format!("{name} is tried only by reading: {why}")),
        Some(why) => return add(limited(format!("{name} has no file to try, and {why}"))),
    });

    let verified = |what: &str, outcome: &anyhow::Result<Outcome>| match outcome {
        Ok(Outcome { done, wrote, .. }) if verify => {
            let (bytes, how) = (HumanBytes(done.bytes), if *wrote { "written, read" } else { "read" });
            let rate = done.bytes as f64 / done.timing.total.as_secs_f64() / 1e9;
            let result = format!("{bytes} {how} and compared, by {}; read at {rate:.2} GB/s", done.engine);
            add(Finding::ok("verify", format!("{name} {what}: {result}")));
        }
        Ok(_) => {}
        Err(error) => add(Finding::failure("verify", format!("{name} {what}: {error:#}"), REPORT_IT)),
    };
    let on_host = trial.run(Device::Host, Route::Host);
    if let Ok(outcome) = &on_host {
        let remedy = "use ext4 or XFS on the drive itself";
        add(match outcome.done.fallbacks.iter().find(|it| it.kind == "no_direct_io") {
            None => Finding::ok("O_DIRECT", format!("{name} has it")),
            Some(it) => Finding::warning("O_DIRECT", format!("{name}: {}", it.message), remedy),
        });
    }
    verified("host memory", &on_host);

    let drives = client.place(name, Device::Host).map(|it| it.drive_nodes).unwrap_or_default();
    let is_near = |gpu: &&Gpu| gpu.node.is_none_or(|node| drives.is_empty() || drives.contains(&node));
    add(placement(folder, &drives, gpus, &Vec::from_iter(gpus.iter().filter(is_near))));
    // Without --verify, try only one GPU: each needs a CUDA context, which takes memory from its job.
    let nearest = gpus.iter().find(is_near).or(gpus.first());
    for gpu in if verify { Vec::from_iter(gpus) } else { Vec::from_iter(nearest) } {
        let (device, what) = (Device::Gpu(gpu.ordinal), format!("GPU {}", gpu.ordinal));
        let unusable = |outcome: &anyhow::Result<Outcome>| {
            let error = outcome.as_ref().err()?.downcast_ref::<gpuferry_client::Error>()?;
            (error.errno() == libc::EOPNOTSUPP).then(|| error.to_string())
        };
        verified(&format!("{what}, the client's copy"), &trial.run(device, Route::Host));
        if client.as_async().daemon().gpu_context() == proto::GpuContext::Never {
            continue;
        }
        let staged = trial.run(device, Route::Staged);
        if let Some(why) = unusable(&staged) {
            let remedy = "the client's copy is used, which cannot use GDS; for the daemon's routes, it must see this GPU and be allowed CUDA IPC: run it as the job's user, and in containers use the host's PID and IPC namespaces";
            add(Finding::warning("import", format!("{name} {what}: {why}"), remedy));
            continue;
        }
        verified(&format!("{what}, staged"), &staged);
        let direct = trial.run(device, Route::Gds);
        if let Some(why) = unusable(&direct) {
            let remedy =
                "the staged route is used; for GDS, see NVIDIA's gdscheck -p, and then restart the daemon";
            add(Finding::warning("gds", format!("{name} {what} is not real GDS: {why}"), remedy));
            continue;
        }
        if direct.is_ok() {
            add(Finding::ok("gds", format!("{name} {what}: GPUDirect Storage works")));
        }
        verified(&format!("{what}, gds"), &direct);
    }
}

fn placement(folder: &Folder, drives: &[u32], gpus: &[Gpu], near: &[&Gpu]) -> Finding {
    let place = format!("{} is on {}", folder.place, nodes(drives));
    let list = crate::print::comma_list(near.iter().map(|gpu| gpu.ordinal));
    let is_far_default =
        |gpu: &&Gpu| gpu.uuid == folder.default_device && near.iter().all(|it| it.uuid != gpu.uuid);
    match gpus.iter().find(is_far_default) {
        _ if gpus.is_empty() || drives.is_empty() => Finding::ok("placement", place),
        _ if near.is_empty() => Finding::warning(
            "placement",
            format!("{place}, where no GPU is, so its bytes cross between nodes"),
            "keep what the GPUs read and write on a drive of their own node",
        ),
        Some(gpu) => Finding::warning(
            "placement",
            format!("{place}, and its default GPU {} on {}", gpu.ordinal, nodes(gpu.node.as_slice())),
            format!("set its device to a GPU of its own node: {list}"),
        ),
        None => Finding::ok("placement", format!("{place}, with GPU {list}")),
    }
}
