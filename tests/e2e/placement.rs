//! Several daemons on one host, in a mount namespace whose sysfs says that it has three NUMA nodes.

use std::{env, fs, os::unix::fs::MetadataExt, path::Path, process::Command};

use gpuferry_client::{
    Buffer, Device, FileRef, Open, Options, Priority, Transfer, WriteMode, blocking::Client,
};
use rustix::process::Signal;

use crate::support::{daemon::Daemon, *};

/// The scratch drive and GPU 1 are on node 1. GPU 0 is on node 2, which has no CPU and is nearest to node 0.
const HOST: &str = r#"
    for directory in /run /sys/dev/block /sys/devices/system /sys/bus; do mount -t tmpfs none $directory || exit; done
    mkdir -p /run/gpuferry /sys/devices/system/node/node2 /sys/dev/block/$DRIVE /sys/bus/pci/devices/d0b1:0{0,1}:00.0
    echo 0-2 >/sys/devices/system/node/online
    echo 20 40 10 >/sys/devices/system/node/node2/distance
    echo 1 | tee /sys/dev/block/$DRIVE/numa_node >/sys/bus/pci/devices/d0b1:01:00.0/numa_node
    echo 2 >/sys/bus/pci/devices/d0b1:00:00.0/numa_node
    exec "$@""#;

/// Runs the named test again on that host. Returns whether this is that run.
fn is_on_the_host(test: &str) -> bool {
    if env::var_os("DRIVE").is_some() {
        return true;
    }
    let drive = fs::metadata(scratch().path()).unwrap().dev();
    let mut again = Command::new("unshare");
    again.args(["-m", "bash", "-c", HOST, "bash"]).arg(env::current_exe().unwrap()).args(["--exact", test]);
    again.env("DRIVE", format!("{}:{}", rustix::fs::major(drive), rustix::fs::minor(drive)));
    let output = again.env_remove("GPUFERRY_SOCKET").output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains(" 1 passed"), "{report}{}", String::from_utf8_lossy(&output.stderr));
    false
}

fn start(node: u32, shared: &Path) -> Daemon {
    let config = tempfile::NamedTempFile::new().unwrap();
    let folders = format!("[folders.shared]\npath = {shared:?}\n[folders.only{node}]\npath = {shared:?}");
    fs::write(&config, format!("peer_directory = '/run/peers'\n{folders}")).unwrap();
    let daemon = Daemon::with(|serve| _ = serve.arg("--config").arg(config.path()));
    for suffix in [".fd", ""] {
        let link = format!("/run/gpuferry/node{node}.sock{suffix}");
        let _ = fs::remove_file(&link);
        std::os::unix::fs::symlink(format!("{}{suffix}", daemon.socket.display()), link).unwrap();
    }
    daemon
}

#[test]
fn each_transfer_goes_to_the_nearest_daemon_that_can_take_it() {
    require!(is_root() && daemon::can_mount(), "it needs to mount a filesystem");
    require!(env::var("CUDA_DOUBLE_GPUS").is_ok_and(|it| it == "2"), "it needs two doubled GPUs");
    if !is_on_the_host("placement::each_transfer_goes_to_the_nearest_daemon_that_can_take_it") {
        return;
    }
    let (shared, bytes) = (scratch(), random(1, MIB));
    fs::write(shared.path().join("f"), &bytes).unwrap();
    let mut daemons = [0, 1].map(|node| start(node, shared.path()));
    let client = Client::connect().unwrap();
    let mut watch = client.watch().unwrap();
    let [host, gpu0, gpu1] =
        [Device::Host, Device::Gpu(0), Device::Gpu(1)].map(|it| Buffer::new(it, MIB).unwrap());
    let count =
        |daemon: &Daemon| daemon.client().stats().unwrap().traffic.iter().map(|it| it.transfers).sum::<u64>();
    // The daemon that ran it, and why.
    let mut run = |transfer: Transfer| {
        let before = count(&daemons[1]);
        let done = client.run(transfer).unwrap();
        assert_eq!(watch.next().unwrap().unwrap().completion.unwrap().bytes, MIB as u64);
        (count(&daemons[1]) - before, done.fallbacks.into_iter().map(|it| it.message).collect::<String>())
    };
    let read = |file: FileRef, buffer: &Buffer| Transfer::read(file).segment(0, buffer);
    let handle = client.open(Open::read("shared:f")).unwrap();
    for (buffer, node) in [(&host, 1), (&gpu0, 0), (&gpu1, 1)] {
        for file in ["shared:f".into(), shared.path().join("f").into(), FileRef::from(&handle)] {
            buffer.copy_from(0, &[0; 9]).unwrap();
            assert_eq!(run(read(file, buffer)), (node, String::new()));
            assert_same(&contents(buffer), &bytes);
        }
    }
    assert_eq!(run(read("only1:f".into(), &host)), (1, String::new()));
    assert_mentions(&run(read("only0:f".into(), &host)).1, &["node1.sock does not serve the folder"]);

    for (device, node, reason) in [(Device::Gpu(0), 0, false), (Device::Host, 1, true)] {
        let new = client.open(Open::write("shared:new", WriteMode::Atomic).device(device)).unwrap();
        let (ran, why) = run(Transfer::write(&new).segment(0, &gpu0));
        assert_eq!((ran, why.contains("without naming this device")), (node, reason));
        client.commit(new).unwrap();
    }
    // A handle keeps to its file, whatever has happened to the name.
    let replaced = client.open(Open::read("shared:new")).unwrap();
    fs::write(shared.path().join("other"), random(2, MIB)).unwrap();
    fs::rename(shared.path().join("other"), shared.path().join("new")).unwrap();
    assert_mentions(&run(read((&replaced).into(), &gpu0)).1, &["another file by now"]);
    assert_same(&contents(&gpu0), &bytes);

    assert_same(&command().args(["read", "only1:f"]).succeeds().stdout, &bytes);
    let status = command().args(["status", "--json"]).json();
    assert_eq!(status["other_daemons"][0]["pid"], daemons[1].child.id());
    let mut bench = command();
    bench.args(["bench", "--gpu", "--io_size=1M", "--loops=1", "--json", "--folder_to_device_mapping"]);
    let mappings =
        bench.args([0, 1].map(|gpu| format!("{}:{gpu}", shared.path().display()))).json()["mappings"].take();
    for (gpu, is_local) in [(0, false), (1, true)] {
        assert_eq!(mappings[gpu]["daemon"], format!("/run/gpuferry/node{gpu}.sock"));
        assert_eq!(mappings[gpu]["locality"]["local"], is_local);
    }

    daemons[1].stop(Signal::KILL);
    let reason = || client.run(read("shared:f".into(), &gpu1)).unwrap().reason;
    assert_mentions(&reason(), &["node0.sock and not the nearest", "node1.sock"]);
    let mut strict = Options::default();
    strict.strict = true;
    let refused = Client::connect_with(strict).unwrap().run(read("shared:f".into(), &host));
    assert_fails(refused, libc::EOPNOTSUPP, &["strict", "not the nearest"]);
    daemons[1] = start(1, shared.path());
    eventually("it goes back", || !reason().contains("nearest"));
    client.release(&gpu1).unwrap();
    assert_eq!(daemons[1].cuda_count("imported"), daemons[1].cuda_count("import-closed"));
}

#[test]
fn urgent_work_in_one_daemon_shortens_the_queue_of_another() {
    let (_alone, peers) = (take_the_machine(), tempfile::tempdir().unwrap());
    let [writing, reading] =
        [0; 2].map(|_| Daemon::configured(&format!("peer_directory = {:?}", peers.path())));
    let (writer, reader) = (writing.client(), reading.client());
    let (source, file) = (Buffer::new(Device::Host, 64 * MIB).unwrap(), reading.put("f", b"x"));
    let write = || Transfer::write("data:out").segment(0, &source).priority(Priority::Bulk);
    writer.run(write()).unwrap();
    let median_queue = |between: &dyn Fn()| {
        let pending = Vec::from_iter((0..2000).map(|_| writer.submit(write())));
        eventually("the writes are under way", || (between(), pending[2].is_done()).1);
        let sample = |_| (between(), writer.stats().unwrap().drives[0].bytes_in_flight).1;
        let mut samples = Vec::from_iter((0..31).map(sample));
        pending.iter().for_each(|it| it.cancel());
        pending.into_iter().for_each(|it| drop(it.wait()));
        samples.sort();
        samples[15]
    };
    let one = Buffer::new(Device::Host, 1).unwrap();
    let alone = median_queue(&|| ());
    let beside = median_queue(&|| {
        _ = reader.run(Transfer::read(&file).segment(0, &one).priority(Priority::Urgent)).unwrap()
    });
    assert!(beside * 4 < alone, "{beside} bytes were queued beside urgent work, and {alone} alone");
}
