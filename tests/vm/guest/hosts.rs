//! The installed package on the kernel that was booted: its features, real cgroups, and each filesystem.

use std::fs;

use gpuferry_client::{
    Buffer, Completion, Device, Engine, FileRef, Open, Transfer, WriteMode, blocking::Client,
};
use rand::{Rng, RngCore, SeedableRng, rngs::SmallRng};
use serde_json::{Value, json};

use crate::{CONFIG, as_user, assert_mentions, eventually, sh};

const MOUNT: &str = "/mnt/tried";
const SHMEM_SETTING: &str = "/sys/kernel/mm/transparent_hugepage/shmem_enabled";

#[test]
fn a_io_uring_registers_buffers_and_acts_as_each_user() {
    println!("{}", sh("uname -r"));
    let (client, buffer) = (Client::connect().unwrap(), Buffer::new(Device::Host, 16 << 20).unwrap());
    let file = client.open(Open::write("nvme0:registered", WriteMode::InPlace)).unwrap();
    eventually("the buffer is registered", || {
        let done = client.run(Transfer::write(&file).segment(0, &buffer)).unwrap();
        assert!(done.engine == Engine::IoUring && done.fallbacks.is_empty(), "{done:?}");
        let tables = sh("cat /proc/$(systemctl show -P MainPID gpuferry@0)/fdinfo/* 2>/dev/null || true");
        tables.contains(&format!("/{}\n", buffer.len()))
    });
    // These take the ring in shared memory.
    client.write_from(&file, 4096, &[7; 4096]).unwrap();
    let reader = client.open(Open::read("nvme0:registered")).unwrap();
    for _ in 0..100 {
        let mut bytes = [0; 4096];
        buffer.copy_from(0, &bytes).unwrap();
        client.run(Transfer::read(&reader).segment(4096, buffer.slice(0, 4096))).unwrap();
        buffer.copy_to(0, &mut bytes).unwrap();
        assert_eq!(bytes, [7; 4096]);
    }
    sh(&as_user("alice", "GPUFERRY_STRICT=1 gpuferry cp --verify nvme1:public nvme0:alices"));
    assert_eq!(sh("cmp /mnt/nvme1/public /mnt/nvme0/alices; stat -c %U /mnt/nvme0/alices"), "alice");
}

#[test]
fn b_buffers_get_huge_pages_by_the_packages_setting_only_where_that_is_needed() {
    let check = || sh("gpuferry doctor /mnt/nvme0 | grep -A3 'huge pages'");
    let is_old = sh("uname -r").starts_with("5.");
    assert_mentions(&check(), &["shared buffers get them"]);
    assert_mentions(&sh(&format!("cat {SHMEM_SETTING}")), &[if is_old { "[advise]" } else { "[never]" }]);

    sh(&format!("echo deny >{SHMEM_SETTING}; systemctl restart gpuferry-huge-pages"));
    assert_mentions(&check(), &["shared buffers get none", "advise", SHMEM_SETTING]);
    fs::write(SHMEM_SETTING, "advise").unwrap();
    assert_mentions(&check(), &["shared buffers get them"]);
}

#[test]
fn c_jobs_are_recognised_in_real_cgroups() {
    let pod = "0f5d1c3e-8a47-4b6e-9c21-7d3e5a9b1f04";
    let mut watch = Client::connect().unwrap().watch().unwrap();
    for (cgroup, id) in [
        ("system.slice/slurmstepd.scope/job_42/step_0/user/task_1".into(), "42"),
        (format!("kubepods/burstable/pod{pod}/container"), pod),
    ] {
        let write = as_user("alice", "gpuferry --socket /run/gpuferry/node0.sock write nvme0:scheduled <<<x");
        sh(&format!(
            "mkdir -p /sys/fs/cgroup/{cgroup}; echo $$ >/sys/fs/cgroup/{cgroup}/cgroup.procs; {write}"
        ));
        assert_eq!(watch.next().unwrap().unwrap().scheduled_job.unwrap().id, id);
    }
}

/// Writes in every mode at odd offsets, and reads back. `behind` is where the bytes must be when a write ends.
fn move_bytes(client: &Client, file: &str, behind: &str) -> Completion {
    const LEN: usize = (5 << 20) + 77;
    let (mut random, mut expected) = (SmallRng::from_os_rng(), vec![0; LEN]);
    let buffer = Buffer::new(Device::Host, LEN).unwrap();
    let mut change = |expected: &mut [u8], is_whole: bool| {
        let start = if is_whole { 0 } else { random.random_range(0..LEN) };
        let end = if is_whole { LEN } else { random.random_range(start..=LEN) };
        random.fill_bytes(&mut expected[start..end]);
        buffer.copy_from(start, &expected[start..end]).unwrap();
        (start as u64, buffer.slice(start, end - start))
    };
    for mode in [WriteMode::Sync, WriteMode::Atomic, WriteMode::InPlace] {
        let (at, slice) = change(&mut expected, mode != WriteMode::InPlace);
        client.run(Transfer::write(file).segment(at, slice).mode(mode)).unwrap();
        assert!(fs::read(behind).unwrap() == expected, "{file}: {mode:?}, at {at}");
    }
    // The handle stays open, so only the daemon's own flush can have sent the partial pages to a server.
    let handle = client.open(Open::write(file, WriteMode::InPlace)).unwrap();
    for _ in 0..3 {
        let (at, slice) = change(&mut expected, false);
        client.run(Transfer::write(&handle).segment(at, slice)).unwrap();
        assert!(fs::read(behind).unwrap() == expected, "{file}: on a handle, at {at}");
    }
    client.close(handle).unwrap();

    let mut read = vec![0; LEN];
    client.read_into(file, 5, &mut read[5..]).unwrap();
    assert!(read[5..] == expected[5..], "{file}: misaligned");
    buffer.copy_from(0, &vec![0; LEN]).unwrap();
    let done = client.run(Transfer::read(file).segment(0, &buffer)).unwrap();
    buffer.copy_to(0, &mut read).unwrap();
    assert!(read == expected, "{file}: aligned");
    fs::remove_file(behind).unwrap();
    done
}

/// Mounts a filesystem, and uses it by an ordinary path and as a folder, on both engines and as two users.
/// Returns how the daemon describes the folder, and the fallbacks of a read.
fn try_filesystem(mount: &str, behind: &str) -> (Value, Vec<String>) {
    sh(&format!("mkdir -p {MOUNT} {behind}; {mount} {MOUNT}; chmod 777 {behind}"));
    let (client, settings) = (Client::connect().unwrap(), fs::read_to_string(CONFIG).unwrap());
    move_bytes(&client, &format!("{MOUNT}/passed"), &format!("{behind}/passed"));
    drop(client);

    let results = [Engine::Threads, Engine::IoUring].map(|engine| {
        fs::write(CONFIG, format!("engine = '{engine}'\n{settings}\n[folders.tried]\npath = '{MOUNT}'\n"))
            .unwrap();
        sh("systemctl reset-failed; systemctl restart gpuferry");
        let done = move_bytes(
            &Client::connect().unwrap(),
            &format!("tried:{engine}"),
            &format!("{behind}/{engine}"),
        );
        assert_eq!(done.engine, engine);
        sh(&as_user("alice", "gpuferry cp --verify nvme1:public tried:copy"));
        assert_eq!(
            sh(&format!("cd {behind}; cmp /mnt/nvme1/public copy; stat -c %U copy; rm copy; ls -A")),
            "alice"
        );
        done
    });
    let status: Value = serde_json::from_str(&sh("gpuferry status --json")).unwrap();
    let mut folder =
        status["folders"].as_array().unwrap().iter().find(|it| it["name"] == "tried").unwrap().clone();
    folder["nodes"] = json!(
        Client::connect().unwrap().place(&FileRef::in_folder("tried", ""), Device::Host).unwrap().drive_nodes
    );
    fs::write(CONFIG, settings).unwrap();
    sh(&format!("systemctl restart gpuferry; umount {MOUNT}"));
    let fallbacks = Vec::from_iter(results[1].fallbacks.iter().map(|it| it.kind.clone()));
    println!("{} on drive {}, with fallbacks {fallbacks:?}", folder["filesystem_type"], folder["drive"]);
    (folder, fallbacks)
}

#[track_caller]
fn assert_type(folder: &Value, name: &str, kind: &str) {
    assert_eq!((&folder["filesystem_type"], &folder["filesystem_kind"]), (&json!(name), &json!(kind)));
}

#[test]
fn d_xfs_and_btrfs_are_local_and_are_placed_by_their_drives() {
    sh("mdadm --stop --scan");
    for (node, name) in [(0, "xfs"), (1, "btrfs")] {
        let drive = sh(&format!("realpath /dev/disk/by-id/nvme-*_spare{node}"));
        let (folder, fallbacks) =
            try_filesystem(&format!("wipefs -qa {drive}; mkfs.{name} -q -f {drive}; mount {drive}"), MOUNT);
        assert_type(&folder, name, "local");
        assert_eq!((&folder["drive"], &folder["nodes"]), (&json!(drive["/dev/".len()..]), &json!([node])));
        assert_eq!(fallbacks, [""; 0]);
    }
}

#[test]
fn e_tmpfs_is_local_and_goes_through_the_page_cache() {
    let (folder, fallbacks) = try_filesystem("mount -t tmpfs none", MOUNT);
    assert_type(&folder, "tmpfs", "local");
    assert_eq!(fallbacks, ["no_direct_io"]);
}

#[test]
fn f_overlay_has_direct_io_only_if_the_filesystem_beneath_has() {
    for (beneath, expected) in [("/mnt/nvme0/layers", &[][..]), ("/dev/shm/layers", &["no_direct_io"])] {
        let layers = format!("lowerdir={beneath}/lower,upperdir={beneath}/upper,workdir={beneath}/work");
        let mount = format!("mkdir -p {beneath}/{{lower,upper,work}}; mount -t overlay none -o {layers}");
        let (folder, fallbacks) = try_filesystem(&mount, MOUNT);
        assert_type(&folder, "overlay", "other");
        assert_eq!(fallbacks, expected);
    }
}

#[test]
fn g_fuse_counts_as_a_network_filesystem() {
    let (folder, fallbacks) = try_filesystem("bindfs /mnt/nvme0/behind", "/mnt/nvme0/behind");
    assert_type(&folder, "fuse", "network");
    assert_eq!(fallbacks, [""; 0]);
}

/// The server is the kernel's own, and squashes root as usual.
#[test]
fn h_nfs_has_each_write_on_the_server_when_it_ends() {
    let export = "/mnt/nvme1/export";
    sh(&format!(
        "mkdir -p {export}; echo '{export} 127.0.0.1(rw,no_subtree_check)' >/etc/exports
        printf '[nfsd]\ngrace-time=10\nlease-time=10\n' >/etc/nfs.conf; systemctl start nfs-server"
    ));
    for options in ["vers=4.2", "vers=3,nolock"] {
        let (folder, fallbacks) =
            try_filesystem(&format!("mount -t nfs -o {options} 127.0.0.1:{export}"), export);
        assert_type(&folder, "nfs", "network");
        assert_eq!(fallbacks, [""; 0]);
    }
    sh("systemctl stop nfs-server");
}
