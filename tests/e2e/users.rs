//! A client can do through the daemon only what it could do itself. These use real second users.

use std::{
    fs::{self, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use gpuferry_client::{Engine, Transfer};

use crate::support::{
    child::{Helper, as_child, child_command, say_ready, this_program},
    daemon::Daemon,
    *,
};

pub const ALICE: u32 = 41001;
pub const BOB: u32 = 41002;
pub const TEAM: u32 = 42000;
pub const NOT_ROOT: &str = "it needs a second user";

pub fn set_mode(path: impl AsRef<Path>, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// Lets other users reach the daemon's socket and a program, and returns the program's path for them.
fn publish(daemon: &Daemon, program: &Path) -> PathBuf {
    let copy = daemon.socket.with_file_name(program.file_name().unwrap());
    set_mode(copy.parent().unwrap(), 0o755);
    if !copy.exists() {
        // By another process, since a child forked here meanwhile would hold the copy open for writing.
        Command::new("cp").args([program, &copy]).succeeds();
    }
    copy
}

/// The same command under `setpriv`. Alice is in the team, and Bob is not.
fn as_user(uid: u32, command: &Command) -> Command {
    let mut setpriv = Command::new("setpriv");
    setpriv.args([
        format!("--reuid={uid}"),
        format!("--regid={uid}"),
        format!("--groups={}", if uid == ALICE { TEAM } else { uid }),
    ]);
    setpriv
        .arg(command.get_program())
        .args(command.get_args())
        .envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    setpriv.env_remove("LD_PRELOAD").current_dir("/");
    setpriv
}

/// A shell command of a user's, in which `$0` is gpuferry.
pub fn shell(daemon: &Daemon, uid: u32, script: &str) -> Command {
    let mut shell = Command::new("sh");
    as_user(
        uid,
        shell.args(["-c", script]).arg(publish(daemon, &program())).env("GPUFERRY_SOCKET", &daemon.socket),
    )
}

/// The running test again, as a user's child with this task.
pub fn child_as(daemon: &Daemon, uid: u32, task: &str) -> Command {
    as_user(uid, &child_command(daemon, &publish(daemon, &this_program()), task))
}

fn open_to_all(daemon: Daemon) -> Daemon {
    set_mode(&daemon.directory, 0o1777);
    daemon
}

fn for_each_engine(mount: Option<&str>, test: impl Fn(&Daemon)) {
    for engine in [Engine::IoUring, Engine::Threads] {
        test(&open_to_all(Daemon::on_mount(mount, |serve| _ = serve.args(["--engine", engine.name()]))));
    }
}

#[test]
fn users_own_what_they_write_and_are_kept_from_each_others_files() {
    require!(is_root(), NOT_ROOT);
    for_each_engine(None, |daemon| {
        shell(
            daemon,
            ALICE,
            "umask 077; echo secret | $0 write data:private && echo x | $0 write --offset 0 data:log",
        )
        .succeeds();
        for name in ["private", "log"] {
            let file = fs::metadata(daemon.path(name)).unwrap();
            assert_eq!((file.uid(), file.gid(), file.mode() & 0o777), (ALICE, ALICE, 0o600));
        }
        assert_eq!(shell(daemon, ALICE, "$0 read data:private").succeeds().stdout, b"secret\n");

        fs::create_dir(daemon.path("roots")).unwrap();
        daemon.put("roots/open", b"open");
        set_mode(daemon.path("roots"), 0o700);
        symlink("private", daemon.path("link")).unwrap();
        for script in [
            "read data:private",
            "write data:private",
            "write --offset 0 data:private",
            "cp data:private data:mine",
            "read data:link",
            "read data:roots/open",
            "write data:roots/new",
        ] {
            shell(daemon, BOB, &format!("$0 {script}")).fails(1, &["Permission denied"]);
        }
        symlink("/etc/passwd", daemon.path("out")).unwrap();
        for path in ["../x", "/etc/passwd", "out"] {
            shell(daemon, BOB, &format!("$0 read data:{path}")).fails(1, &["outside its folder"]);
        }
        // The sticky bit keeps Bob from replacing a file that he may write.
        set_mode(daemon.path("log"), 0o666);
        shell(daemon, BOB, "$0 write data:log").fails(1, &["not permitted"]);
        assert_eq!(names_in(&daemon.directory), ["link", "log", "out", "private", "roots"]);

        daemon.put("teams", b"ours");
        chown(daemon.path("teams"), None, Some(TEAM)).unwrap();
        set_mode(daemon.path("teams"), 0o640);
        assert_eq!(shell(daemon, ALICE, "$0 read data:teams").succeeds().stdout, b"ours");
        shell(daemon, BOB, "$0 read data:teams").fails(1, &["Permission denied"]);

        // Root has its own capabilities, and no more.
        assert_eq!(daemon.command("read data:private").succeeds().stdout, b"secret\n");
        let mut confined = Command::new("setpriv");
        confined
            .args(["--bounding-set=-all", "--inh-caps=-all"])
            .arg(program())
            .args(["read", "data:private"]);
        confined.env("GPUFERRY_SOCKET", &daemon.socket).fails(1, &["Permission denied"]);

        // Every thread is the daemon again.
        for thread in names_in(format!("/proc/{}/task", daemon.child.id()).as_ref()) {
            let status = fs::read_to_string(format!("/proc/{thread}/status")).unwrap_or_default();
            assert!(
                status.is_empty() || status.contains("iou-wrk") || status.contains("Uid:\t0\t0\t0\t0"),
                "{status}"
            );
        }
    });
}

#[test]
fn a_users_write_clears_setuid_and_cannot_use_reserved_blocks() {
    require!(is_root(), NOT_ROOT);
    let half_reserved = r#"truncate -s 64M "$0/image" && mkfs.ext4 -q -b 4096 -m 50 "$0/image" && mount -o loop "$0/image" "$0""#;
    for_each_engine(Some(half_reserved), |daemon| {
        // One whole page goes direct, and one byte through the page cache.
        for bytes in [4096, 1] {
            daemon.put("program", &[0; 8192]);
            set_mode(daemon.path("program"), 0o4777);
            shell(daemon, BOB, &format!("head -c {bytes} /dev/zero | $0 write --offset 0 data:program"))
                .succeeds();
            assert_eq!(fs::metadata(daemon.path("program")).unwrap().mode() & 0o7777, 0o777);
        }

        let (client, bytes) = (daemon.client(), random(1, 36 * MIB));
        shell(daemon, BOB, "head -c 36M /dev/zero | $0 write --offset 0 data:bobs").fails(1, &["No space"]);
        fs::remove_file(daemon.path("bobs")).unwrap();
        eventually("root's write fits", || client.write_from("data:roots", 0, &bytes).is_ok());
        set_mode(daemon.path("roots"), 0o644);
        shell(daemon, BOB, "$0 cp data:roots data:bobs").fails(1, &["cannot open", "No space"]);
    });
}

#[test]
fn a_daemon_without_the_capabilities_opens_paths_for_its_own_user_only() {
    require!(is_root(), NOT_ROOT);
    let (host, shared) = (Daemon::start(), tempfile::tempdir_in("/tmp").unwrap());
    set_mode(&shared, 0o777);
    let directory = shared.path().display();
    fs::write(shared.path().join("c.toml"), "socket = 's'\nsocket_mode = '0666'\nfolders.data.path = '.'")
        .unwrap();
    let mut alices = Helper::of(
        shell(&host, ALICE, &format!("exec $0 serve --config {directory}/c.toml"))
            .stderr(std::process::Stdio::null()),
    );
    eventually("it listens", || std::os::unix::net::UnixStream::connect(shared.path().join("s")).is_ok());
    let run = |uid, script: &str| {
        shell(&host, uid, &format!("cd {directory}; GPUFERRY_SOCKET=s; umask 077; {script}"))
    };

    run(ALICE, "echo secret | $0 write data:private").succeeds();
    run(BOB, "$0 read data:private").fails(1, &["only for its own user", "CAP_SETUID"]);
    run(BOB, "echo x | $0 write private").fails(1, &["only for its own user"]);
    run(BOB, "$0 read private").fails(1, &["Permission denied"]);
    assert_eq!(run(BOB, "echo mine | $0 write --offset 0 bobs && $0 read bobs").succeeds().stdout, b"mine\n");
    assert_eq!(fs::metadata(shared.path().join("bobs")).unwrap().uid(), BOB);
    assert!(alices.0.try_wait().unwrap().is_none());
}

#[test]
fn the_socket_takes_its_group_and_a_folder_can_be_read_only() {
    require!(is_root(), NOT_ROOT);
    let models = scratch();
    fs::write(models.path().join("f"), "abc").unwrap();
    let daemon = Daemon::configured(&format!(
        "socket_group = {TEAM}\n[folders.models]\npath = {:?}\nread_only = true",
        models.path()
    ));
    shell(&daemon, ALICE, "$0 status").succeeds();
    shell(&daemon, BOB, "$0 status").fails(1, &["Permission denied"]);
    for arguments in ["write models:f", "write --offset 0 models:new"] {
        daemon.command(arguments).fails(1, &["read-only"]);
    }
    assert_eq!(
        (daemon.command("read models:f").succeeds().stdout, names_in(models.path()).len()),
        (b"abc".into(), 1)
    );
}

#[test]
fn a_user_watches_only_their_own_and_operators_watch_all() {
    if let Some((client, expected)) = as_child() {
        let mut watch = client.watch().unwrap();
        say_ready();
        let first = watch.next().unwrap().unwrap();
        return assert_eq!((first.uid.to_string(), first.missed), (expected, 0));
    }
    require!(is_root(), NOT_ROOT);
    let daemon = open_to_all(Daemon::configured(&format!("operator_group = {TEAM}")));
    let watch = |uid, first_seen: u32| {
        let mut watcher = Helper::of(&mut child_as(&daemon, uid, &first_seen.to_string()));
        watcher.wait_until_ready();
        watcher
    };
    let (watchers, client) = ([watch(ALICE, 0), watch(BOB, BOB)], daemon.client());
    let roots = client.watch().unwrap();
    client.run(Transfer::write("data:roots")).unwrap();
    shell(&daemon, BOB, "$0 write data:bobs").succeeds();
    watchers.into_iter().for_each(Helper::finish);
    assert_eq!(roots.take(2).map(|event| event.unwrap().uid).collect::<Vec<_>>(), [0, BOB]);
}

#[test]
fn a_users_write_through_cufile_is_their_own_too() {
    require!(is_root(), NOT_ROOT);
    require!(cuda::on_double(), cuda::NOT_DOUBLE);
    let daemon = open_to_all(Daemon::with(|serve| _ = serve.env("CUDA_DOUBLE_IMPORTS", "any")));
    let double = std::env::split_paths(&std::env::var_os("LD_LIBRARY_PATH").unwrap())
        .map(|it| it.join("libcuda.so.1"))
        .find(|it| it.exists());
    let libraries = publish(&daemon, &double.unwrap()).with_file_name("");
    daemon.put("program", &[0; 8192]);
    set_mode(daemon.path("program"), 0o4777);
    shell(&daemon, BOB, "head -c 4096 /dev/urandom | $0 write --offset 0 --route gds data:program")
        .env("LD_LIBRARY_PATH", libraries)
        .succeeds();
    assert_eq!(fs::metadata(daemon.path("program")).unwrap().mode() & 0o7777, 0o777);
}

#[test]
fn only_operators_may_apply_a_profile() {
    require!(is_root(), NOT_ROOT);
    let daemon = Daemon::configured(&format!("operator_group = {TEAM}"));
    set_mode(&daemon.directory, 0o777);
    let logs = daemon.socket.with_file_name("logs");
    fs::create_dir(&logs).unwrap();
    fs::write(logs.join("read_block_overlap_ftd1_d8_bs1M_p1.txt"), "E2E Read Speed = 1.5 GB/sec").unwrap();
    let script = format!("$0 tune --from_logs {} --nvme_dir data: --apply >/dev/null", logs.display());
    shell(&daemon, BOB, &script).fails(1, &["operator_group"]);
    assert_eq!(daemon.command("status --json").json()["profiles"], serde_json::json!([]));
    shell(&daemon, ALICE, &script).succeeds();
    assert_eq!(daemon.command("status --json").json()["profiles"][0]["settings"]["queue_depth"], 8);
}

#[test]
fn a_user_sees_only_their_own_unfinished_work() {
    require!(is_root(), NOT_ROOT);
    let daemon = Daemon::configured("[folders.slow]\npath = '/dev/shm'\nbytes_per_second = '64K'");
    let (client, file) = (daemon.client(), tempfile::NamedTempFile::new_in("/dev/shm").unwrap());
    let write = client.submit(Transfer::write(file.path()).segment(0, &vec![0; 4 * MIB].into()));
    eventually("root sees it", || daemon.command("status --inflight --json").json()["count"] == 1);
    assert_eq!(shell(&daemon, BOB, "$0 status --inflight").succeeds().stdout, b"0 unfinished\n");
    write.cancel();
}
