//! Shared reads and the cache on real NFS, under the installed package with its two daemons.
//!
//! The emulated CPUs are slow, so the network and the drives are slowed further, until they set the pace as they do
//! on a real host. The times are only printed.

use std::{fs, os::unix::fs::FileExt, time::Instant};

use gpuferry_client::{Buffer, Device, Options, Transfer, blocking::Client};
use rand::{RngCore, SeedableRng, rngs::SmallRng};

use crate::{CONFIG, as_user, assert_mentions, sh, try_sh};

const EXPORT: &str = "/mnt/nvme1/models";
const MOUNT: &str = "/mnt/models";
const LEN: usize = 64 << 20;
const TWO_DRIVES: &str = "['/mnt/nvme0/cache', '/mnt/nvme1/cache']";

fn serve_nfs(options: &str) {
    sh(&format!(
        "mkdir -p {EXPORT}/llama {MOUNT}; echo '{EXPORT} 127.0.0.1(rw,no_subtree_check,no_root_squash)' >/etc/exports
        printf '[nfsd]\ngrace-time=10\nlease-time=10\n' >/etc/nfs.conf; systemctl restart nfs-server
        mount -t nfs -o {options} 127.0.0.1:{EXPORT} {MOUNT}; install -d -o gpuferry /mnt/nvme{{0,1}}/cache"
    ));
}

/// Restarts the daemons with the folder `models`, which is cached unless `directories` is empty.
fn configure(original: &str, directories: &str) {
    let folder = format!("[folders.models]\npath = '{MOUNT}'\ncache = {}", directories != "[]");
    fs::write(CONFIG, format!("{original}\n{folder}\n[cache]\ndirectories = {directories}\n")).unwrap();
    sh("systemctl reset-failed; systemctl restart gpuferry; gpuferry status");
}

fn bytes_from_server() -> usize {
    sh("awk '$1 == \"io\" {print $2}' /proc/net/rpc/nfsd").parse().unwrap()
}

/// Clients, half of them on each daemon, read a file at once. Returns the time of the slowest, and the server's bytes.
fn load(count: usize, file: &str, expected: &[u8]) -> (f64, usize) {
    let connect =
        |index| Client::connect_with(Options::at(format!("/run/gpuferry/node{}.sock", index % 2))).unwrap();
    let clients =
        Vec::from_iter((0..count).map(|index| (connect(index), Buffer::new(Device::Host, LEN).unwrap())));
    clients.iter().for_each(|(client, buffer)| assert!(client.register(buffer).unwrap()));
    let (before, started) = (bytes_from_server(), Instant::now());
    let pending = Vec::from_iter(
        clients.iter().map(|(client, buffer)| client.submit(Transfer::read(file).segment(0, buffer))),
    );
    pending.into_iter().for_each(|pending| drop(pending.wait().unwrap()));
    let (seconds, mut found) = (started.elapsed().as_secs_f64(), vec![0; LEN]);
    for (_, buffer) in &clients {
        buffer.copy_to(0, &mut found).unwrap();
        assert!(found == expected, "{file} was read wrongly");
    }
    (seconds, bytes_from_server() - before)
}

#[test]
fn a_eight_clients_read_nfs_once_and_the_next_load_not_at_all() {
    let (original, mut bytes) = (fs::read_to_string(CONFIG).unwrap(), vec![0; LEN]);
    SmallRng::from_os_rng().fill_bytes(&mut bytes);
    serve_nfs("vers=4.2");
    let (behind, model) = (format!("{EXPORT}/llama/model"), "models:llama/model");
    [&behind, "/mnt/nvme0/local"].iter().for_each(|path| fs::write(path, &bytes).unwrap());
    sh("sync; tc qdisc add dev lo root tbf rate 48mbit burst 256k limit 64m");

    for directories in ["[]", TWO_DRIVES] {
        let [one, eight] = [1, 8].map(|count| {
            configure(&original, directories);
            sh("gpuferry cache drop --all || true");
            load(count, model, &bytes)
        });
        let share = eight.1 as f64 / LEN as f64;
        println!(
            "cache {directories}: eight took {:.2}x the {:.1} s of one, and read {share:.3}x",
            eight.0 / one.0,
            one.0
        );
        assert!((1.0..=1.05).contains(&share));
    }

    // A new mount has a new device number.
    sh(&format!(
        "systemctl stop 'gpuferry@*'; umount {MOUNT}; mkdir -p /mnt/spacer; mount -t tmpfs none /mnt/spacer"
    ));
    serve_nfs("vers=4.2");
    let limit = |rate| {
        sh(&format!(
            "systemctl set-property --runtime gpuferry@0 IOReadBandwidthMax='/mnt/nvme0 {rate}' IOReadBandwidthMax='/mnt/nvme1 {rate}'"
        ))
    };
    configure(&original, TWO_DRIVES);
    limit("8M");
    let (two, from_server) = load(1, model, &bytes);
    assert_eq!(from_server, 0);
    let contained =
        format!("mount --bind {MOUNT}/llama /mnt/spacer && gpuferry cp --json /mnt/spacer/model /tmp/copy");
    assert_mentions(
        &sh(&format!("unshare -m sh -c '{contained}'")),
        &[&format!("\"bytes_from_cache\":{LEN}")],
    );
    sh("gpuferry cache drop --all");
    configure(&original, "['/mnt/nvme0/cache']");
    sh(&as_user("alice", "gpuferry cache warm models:llama"));
    let [(one, from_server), (local, _)] = [model, "nvme0:local"].map(|file| load(1, file, &bytes));
    assert_eq!(from_server, 0);
    println!("a hit ran at {:.2}x a local read, and from two drives at {:.2}x one", local / one, one / two);
    limit("100G");

    // The client would trust the attributes that it remembers for up to a minute.
    sh("tc qdisc del dev lo root");
    let file = fs::File::options().write(true).open(&behind).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    bytes[5 << 20] ^= 1;
    file.write_all_at(&bytes[5 << 20..][..1], 5 << 20).and(file.set_modified(modified)).unwrap();
    assert_eq!(load(1, model, &bytes).1, LEN);
    sh(&format!("chmod 700 {MOUNT}/llama"));
    assert_mentions(
        &try_sh(&as_user("alice", &format!("gpuferry read {model} >/dev/null"))).1,
        &["Permission denied"],
    );

    fs::write(CONFIG, original).unwrap();
    sh(&format!(
        "systemctl restart gpuferry; umount {MOUNT}; rm -r {EXPORT}/llama /mnt/nvme0/local /tmp/copy /mnt/nvme?/cache"
    ));
}

#[test]
fn b_the_seeded_mix_of_faults_finds_no_wrong_byte_on_nfs() {
    serve_nfs("vers=3,nolock");
    let variables = format!(
        "GPUFERRY_BIN=/usr/bin/gpuferry GPUFERRY_TEST_DIR=/mnt/nvme0 GPUFERRY_TEST_MOUNT={MOUNT}:{EXPORT}"
    );
    let output = sh(&format!("{variables} /opt/e2e --nocapture cache::mixed"));
    assert_mentions(&output, &["1 passed", "forbidden read"]);
    println!("{}", output.lines().find(|line| line.contains("forbidden read")).unwrap());
    sh(&format!("umount {MOUNT}; rm -r {EXPORT}/*; systemctl stop nfs-server"));
}
