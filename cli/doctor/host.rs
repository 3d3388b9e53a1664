//! Checks the kernel, the GPUs and cuFile, as this process sees them.

use std::{
    fs,
    io::{stderr, stdout},
    os::fd::AsFd,
    path::Path,
    time::Duration,
};

use gpuferry_gpu::cufile;
use gpuferry_os::{mapping::Mapping, pages::Pages, topology::Topology};

use super::report::{Finding, Report, nodes};
use crate::print;

const CUFILE_DEADLINE: Duration = Duration::from_secs(20);

pub const STUB_REMEDY: &str =
    "take the toolkit's stubs folder off LD_LIBRARY_PATH and out of /etc/ld.so.conf.d";
pub const FABRIC_REMEDY: &str = "run `systemctl enable --now nvidia-fabricmanager`, of the driver's own version; the daemon then recovers by itself";

#[derive(Clone)]
pub struct Gpu {
    pub ordinal: u32,
    pub uuid: String,
    pub node: Option<u32>,
}

pub fn check_system(report: &mut Report) {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let user = rustix::process::geteuid().as_raw();
    let machine = system.machine().to_string_lossy();
    let pages = Pages::of_host();
    let summary = format!(
        "gpuferry {}, Linux {release} {machine}, {} KiB pages, user {user}",
        print::VERSION,
        pages.base >> 10
    );
    // The version is not judged, since distributions backport features. The other checks try each one.
    report.add(Finding::ok("system", summary));

    report.add(match Mapping::shareable(2 * pages.alignment()).map(|(_, mapping)| has_huge_pages(&mapping)) {
        Ok(_) if pages.huge.is_none() => Finding::ok("huge pages", "pages of this size make them unnecessary"),
        Ok(true) => Finding::ok("huge pages", "shared buffers get them"),
        Ok(false) => Finding::warning(
            "huge pages",
            "shared buffers get none, which can halve the speed of large transfers",
            "write advise to /sys/kernel/mm/transparent_hugepage/shmem_enabled, which affects only programs that ask for huge pages; if it is set already, free some memory",
        ),
        Err(error) => Finding::failure(
            "huge pages",
            format!("cannot allocate shared memory: {error}"),
            "allow memfd_create, and raise the memory limit",
        ),
    });
}

fn has_huge_pages(mapping: &Mapping) -> bool {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap_or_default();
    let start = format!("{:x}-", mapping.address());
    let mut lines = maps.lines().skip_while(|line| !line.starts_with(&start));
    lines.find_map(|line| line.strip_prefix("ShmemPmdMapped:")).is_some_and(|size| size.trim() != "0 kB")
}

pub fn check_gpus(report: &mut Report) -> Vec<Gpu> {
    let found = gpuferry_gpu::Gpu::all().unwrap_or_else(|error| {
        report.add(match error {
            gpuferry_gpu::Error::NotReady => Finding::failure("fabric", error, FABRIC_REMEDY),
            gpuferry_gpu::Error::OnlyStub => Finding::warning("driver", error, STUB_REMEDY),
            _ => {
                let remedy =
                    "for GPU memory, install NVIDIA's driver and give this user or container the GPUs";
                Finding::warning("driver", error, remedy)
            }
        });
        Vec::new()
    });
    if let Some(version) = gpuferry_gpu::driver_version().ok().filter(|_| !found.is_empty()) {
        report.add(Finding::ok("driver", format!("CUDA {version}")));
    }
    if let Some(stub) = gpuferry_gpu::passed_over_stub() {
        let message = format!(
            "the loader finds the toolkit's stub first, as {}; gpuferry passes it over, and other programs will not",
            stub.display()
        );
        report.add(Finding::warning("driver", message, STUB_REMEDY));
    }
    let describe = |gpu: gpuferry_gpu::Gpu| {
        let (name, address) = (gpu.name().unwrap_or_default(), gpu.pci_address().unwrap_or_default());
        let (ordinal, uuid, node) =
            (gpu.ordinal(), gpu.uuid().to_string(), Topology::of_host().pci_node(&address));
        let summary = format!("{ordinal}: {name}, {uuid}, at {address} on {}", nodes(node.as_slice()));
        report.add(Finding::ok("gpu", summary));
        Gpu { ordinal, uuid, node }
    };
    let gpus: Vec<_> = found.into_iter().map(describe).collect();

    // With a GPU, skip this check: trying the gds route on each folder is more informative.
    let check_host = || if gpus.is_empty() { cufile::check_host(CUFILE_DEADLINE) } else { Ok(()) };
    let verdict = printing_to_stderr(|| {
        cufile::installed_version().map(|version| (format!("cuFile {version}"), check_host()))
    });
    let remedy = "the staged route works without it; for the gds route, see NVIDIA's gdscheck -p";
    report.add(match verdict {
        Ok((name, Ok(()))) => Finding::ok(
            "cufile",
            format!("{name} is installed, as {}", cufile::library_path().unwrap_or(Path::new("")).display()),
        ),
        Ok((name, Err(why))) => {
            Finding::warning("cufile", format!("{name} is not real GDS here: {why}"), remedy)
        }
        Err(why) => Finding::warning("cufile", why, remedy),
    });
    gpus
}

/// Runs `work` with standard output redirected, since cuFile prints errors there and would corrupt the
/// report.
fn printing_to_stderr<T>(work: impl FnOnce() -> T) -> T {
    let Ok(own) = stdout().as_fd().try_clone_to_owned() else { return work() };
    let _ = rustix::stdio::dup2_stdout(stderr());
    let result = work();
    // SAFETY: a null pointer is valid, and flushes all of the C library's streams.
    unsafe { libc::fflush(std::ptr::null_mut()) };
    let _ = rustix::stdio::dup2_stdout(own);
    result
}
