//! Linux 4.18, made by denying the calls and flags that it lacks. `tests/vm/run` boots a real 5.10.

use std::{fs, os::unix::fs::MetadataExt, path::Path, process::Command};

use gpuferry_client::Engine;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};

use crate::{
    support::{
        daemon::{Daemon, can_mount, in_own_mounts},
        seccomp::{deny, deny_if},
        *,
    },
    users::{BOB, NOT_ROOT, shell},
};

const MADV_COLLAPSE: u64 = 25;

fn as_on_4_18(command: &mut Command) {
    // From pidfd_send_signal in 5.1, every architecture numbers new calls alike. io_uring and openat2 are among them.
    (libc::SYS_pidfd_send_signal..512).for_each(|call| deny(command, call, libc::ENOSYS));
    for advice in [libc::MADV_POPULATE_WRITE as u64, MADV_COLLAPSE] {
        deny_if(command, libc::SYS_madvise, (2, Eq, advice), libc::EINVAL);
    }
    // The real kernel answers and leaves the mount id out, which seccomp cannot imitate.
    let mount_id = libc::STATX_MNT_ID.into();
    deny_if(command, libc::SYS_statx, (3, MaskedEq(mount_id), mount_id), libc::EINVAL);
}

#[test]
fn a_private_daemon_copies_by_threads() {
    require!(no_system_daemon(), "a daemon is running under /run/gpuferry");
    let (directory, bytes) = (scratch(), random(1, 9 * MIB + 5));
    fs::write(directory.path().join("a"), &bytes).unwrap();
    let mut copy = command();
    as_on_4_18(copy.args(["cp", "a", "b", "--verify", "--json"]).current_dir(&directory));
    assert_eq!(copy.json()["engine"], "threads");
    assert_same(&fs::read(directory.path().join("b")).unwrap(), &bytes);
}

/// QEMU's user-mode emulation does this.
#[test]
fn buffers_work_where_advice_succeeds_and_does_nothing() {
    let (daemon, bytes) = (Daemon::start(), random(1, 3 * MIB));
    let mut read = daemon.command(&format!("read {}", daemon.put("f", &bytes)));
    for advice in [libc::MADV_POPULATE_WRITE as u64, MADV_COLLAPSE] {
        deny_if(&mut read, libc::SYS_madvise, (2, Eq, advice), 0);
    }
    assert_same(&read.succeeds().stdout, &bytes);
}

#[test]
fn a_shared_daemon_acts_as_each_user_and_keeps_paths_inside_its_folders() {
    require!(is_root(), NOT_ROOT);
    let daemon = Daemon::with(as_on_4_18);
    Command::new("chmod").arg("1777").arg(&daemon.directory).succeeds();
    daemon.put("private", b"secret");
    Command::new("chmod").arg("600").arg(daemon.path("private")).succeeds();
    let as_bob = |script| {
        let mut shell = shell(&daemon, BOB, script);
        as_on_4_18(&mut shell);
        shell
    };
    as_bob("printf old | $0 write data:own && printf abc | $0 write data:own").succeeds();
    Command::new("chmod").arg("444").arg(daemon.path("own")).succeeds();
    as_bob("printf new | $0 write data:own").fails(1, &["Permission denied"]);
    assert_eq!((daemon.get("own"), fs::metadata(daemon.path("own")).unwrap().uid()), (b"abc".into(), BOB));
    as_bob("$0 read data:private").fails(1, &["Permission denied"]);
    as_bob("$0 read data:../x").fails(1, &["outside its folder"]);
    assert_eq!(daemon.client().as_async().daemon().engine(), Engine::Threads);
    assert_mentions(&daemon.log(), &["io_uring is not available", "one component at a time"]);
}

/// Otherwise a daemon that is killed while a mount is stuck would keep its sockets from the next.
#[test]
fn only_the_listening_thread_holds_the_sockets() {
    let daemon = Daemon::with(as_on_4_18);
    daemon.command("status").succeeds();
    let tasks = Path::new("/proc").join(daemon.child.id().to_string()).join("task");
    let is_listener =
        |task: &String| fs::read(tasks.join(task).join("comm")).is_ok_and(|it| it == b"ferry-listen\n");
    let files = |task: &str| {
        let entries = fs::read_dir(tasks.join(task).join("fd")).unwrap().flatten();
        let opened = entries.filter(|entry| !["0", "1", "2"].map(Into::into).contains(&entry.file_name()));
        Vec::from_iter(opened.flat_map(|entry| fs::read_link(entry.path())))
    };
    let (own, shared) = (
        files(&names_in(&tasks).into_iter().find(is_listener).unwrap()),
        files(&daemon.child.id().to_string()),
    );
    let sockets = Vec::from_iter(own.iter().filter(|file| file.to_string_lossy().starts_with("socket:")));
    assert!(
        sockets.len() >= 2 && !sockets.iter().any(|socket| shared.contains(socket)),
        "{own:?} {shared:?}"
    );
    assert!(shared.contains(&daemon.directory) && !own.contains(&daemon.directory), "{own:?} {shared:?}");
}

#[test]
fn a_path_in_the_clients_own_mount_is_not_taken_for_the_daemons_file() {
    require!(can_mount(), "it needs to mount a filesystem");
    let daemon = Daemon::start();
    fs::create_dir(daemon.path("sub")).unwrap();
    daemon.put("sub/f", b"the daemon's");
    let mounts = r#"mount -t tmpfs none "$0" && printf "the client's" >"$0/f""#;
    let mut read = in_own_mounts(mounts, daemon.path("sub").to_str().unwrap());
    read.arg(program()).arg("read").arg(daemon.path("sub/f")).env("GPUFERRY_SOCKET", &daemon.socket);
    as_on_4_18(&mut read);
    assert_eq!(read.succeeds().stdout, b"the client's");

    let watch = daemon.client().watch().unwrap();
    let mut outside = daemon.command("read sub/f");
    as_on_4_18(&mut outside);
    assert_eq!(outside.succeeds().stdout, b"the daemon's");
    assert_eq!(watch.into_iter().next().unwrap().unwrap().folder, "data");
}

#[test]
fn a_folder_follows_a_drive_that_is_mounted_late() {
    crate::systemd::follow_a_late_mount(as_on_4_18);
}
