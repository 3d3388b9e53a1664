//! Finding NVIDIA's libraries, waiting for the fabric manager, and trying GDS before it is relied on.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use gpuferry_client::{Buffer, Copier, Device, Route, Transfer};

use crate::support::{
    cuda::{self, NOT_DOUBLE},
    daemon::Daemon,
    *,
};

fn double() -> PathBuf {
    let folders = env::var_os("LD_LIBRARY_PATH").unwrap();
    env::split_paths(&folders).map(|it| it.join("libcuda.so.1")).find(|it| it.exists()).unwrap()
}

fn link(target: &Path, at: PathBuf) {
    fs::create_dir_all(at.parent().unwrap()).unwrap();
    symlink(target, at).unwrap();
}

fn route_of_a_copy(daemon: &Daemon) -> (String, String) {
    let bytes = random(1, 3 * MIB);
    daemon.put("a", &bytes);
    let done = daemon.command("cp a b --device 0 --json").json();
    assert_same(&daemon.get("b"), &bytes);
    (done["route"].as_str().unwrap().into(), done["reason"].as_str().unwrap().into())
}

#[test]
fn the_toolkits_stub_is_never_taken_for_the_driver() {
    require!(cuda::on_double(), NOT_DOUBLE);
    let (stubs, stub) = (scratch(), Path::new(&env::var("CUDA_DOUBLE_STUBS").unwrap()).join("libcuda.so"));
    // Images that build CUDA code often add this second name.
    ["libcuda.so", "libcuda.so.1"].into_iter().for_each(|name| link(&stub, stubs.path().join(name)));
    let path = env::join_paths([stubs.path(), double().parent().unwrap()]).unwrap();
    let daemon = Daemon::with(|serve| _ = serve.env("LD_LIBRARY_PATH", path));
    assert_eq!(route_of_a_copy(&daemon).0, "gds");
    let report = daemon.command("doctor").env("LD_LIBRARY_PATH", stubs.path()).succeeds().stdout;
    assert_mentions(
        &String::from_utf8(report).unwrap(),
        &["has passed over the toolkit's stub", "stubs folder off"],
    );
    if cuda::hide_driver(&mut command()) {
        daemon
            .command("cp a b --device 0")
            .env("LD_LIBRARY_PATH", stubs.path())
            .fails(1, &["toolkit's stub"]);
    }
}

#[test]
fn cufile_is_found_in_the_toolkit_and_where_pip_puts_it() {
    require!(cuda::on_double(), NOT_DOUBLE);
    for (variable, value, folder) in [
        ("CUDA_HOME", "cuda", "cuda/lib64"),
        ("VIRTUAL_ENV", "env", "env/lib/python3.12/site-packages/nvidia/cu13/lib"),
        ("PATH", "local/bin", "local/lib/python3.10/dist-packages/nvidia/cufile/lib"),
        ("GPUFERRY_CUFILE", "anywhere", "anywhere"),
    ] {
        let root = scratch();
        link(&double(), root.path().join("driver/libcuda.so.1"));
        link(&double(), root.path().join(folder).join("libcufile.so.0"));
        let daemon = Daemon::with(|serve| {
            serve.env("LD_LIBRARY_PATH", root.path().join("driver")).env(variable, root.path().join(value));
        });
        let found = daemon.client().describe().unwrap().libraries.unwrap().cufile;
        assert_eq!(Path::new(&found), root.path().join(folder).join("libcufile.so.0"));
        assert_eq!(route_of_a_copy(&daemon).0, "gds");
    }
}

#[test]
fn a_daemon_that_starts_before_the_fabric_manager_recovers() {
    require!(cuda::on_double(), NOT_DOUBLE);
    for (retry, policy) in [("never", "first_use"), ("works", "first_use"), ("never", "start")] {
        let folder = scratch();
        let ready = folder.path().join("ready");
        let daemon = Daemon::with(|serve| {
            serve
                .env("CUDA_DOUBLE_FABRIC_FILE", &ready)
                .env("CUDA_DOUBLE_INIT_RETRY", retry)
                .args(["--gpu-context", policy]);
        });
        assert_mentions(&route_of_a_copy(&daemon).1, &["staged by the client", "nvidia-fabricmanager"]);
        fs::write(&ready, "").unwrap();
        if policy == "start" {
            eventually("the daemon opens a GPU by itself", || daemon.cuda_count("context-created") > 0);
        }
        let client = daemon.client();
        eventually("the daemon sees the GPUs", || !client.describe().unwrap().gpus.is_empty());
        assert_eq!(route_of_a_copy(&daemon).0, "gds");
    }
}

#[test]
fn auto_does_not_depend_on_gds_that_fails_its_trial() {
    require!(cuda::on_double(), NOT_DOUBLE);
    for (variable, value, routes) in [
        ("CUDA_DOUBLE_FAULTS", "cuFileRead:1:5030", [Route::Staged, Route::Gds]),
        ("CUDA_DOUBLE_FAULTS", "cuFileWrite:1:5030", [Route::Gds, Route::Staged]),
        ("CUDA_DOUBLE_CORRUPT", "cufile", [Route::Staged, Route::Staged]),
    ] {
        let (daemon, bytes) = (Daemon::with(|serve| _ = serve.env(variable, value)), random(1, 3 * MIB));
        let (client, buffer) = (daemon.client(), Buffer::new(Device::Gpu(0), 3 * MIB).unwrap());
        let transfers = [Transfer::read(daemon.put("in", &bytes)), Transfer::write("data:out")];
        for (transfer, route) in transfers.into_iter().zip(routes) {
            let done = client.run(transfer.segment(0, &buffer).copy(Copier::Daemon)).unwrap();
            assert_eq!(
                (done.route, done.reason.contains("failed a trial")),
                (route, route == Route::Staged),
                "{value}"
            );
        }
        assert_same(&daemon.get("out"), &bytes);
    }
}

#[test]
fn doctor_notices_a_daemon_that_cannot_read_the_kernels_symbols() {
    require!(cuda::on_double(), NOT_DOUBLE);
    require!(crate::support::daemon::can_mount(), "it needs to mount a filesystem");
    require!(Path::new("/proc/kallsyms").exists(), "it needs to mount over /proc/kallsyms, which is missing");
    for (script, is_hidden) in [("mount --bind /dev/null /proc/kallsyms", true), ("true", false)] {
        let report = Daemon::on_mount(Some(script), |_| {}).command("doctor").succeeds().stdout;
        assert_eq!(String::from_utf8(report).unwrap().contains("ProtectKernelTunables=no"), is_hidden);
    }
}
