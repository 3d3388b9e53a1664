//! Kernels that lack what gVisor lacks, made with seccomp. `tests/gpu-host/rehearse` has gVisor itself.

use std::{
    fs::{self, Permissions},
    io::{BufRead, BufReader},
    os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink},
    path::Path,
    process::{Command, Stdio},
};

use gpuferry_client::{Buffer, Device, FileRef, Route, Transfer, WriteMode};
use seccompiler::SeccompCmpOp;

use crate::{
    support::{
        daemon::Daemon,
        seccomp::{deny, deny_if},
        *,
    },
    users::{BOB, NOT_ROOT, shell},
};

/// gVisor gives this date as that of its kernel's build.
pub fn is_gvisor() -> bool {
    rustix::system::uname().version().to_string_lossy().contains("Sun Jan 10 15:06:54 PST 2016")
}

/// Takes away `SO_PEERGROUPS`, `openat2` and io_uring.
fn sandbox(command: &mut Command) {
    deny_if(
        command,
        libc::SYS_getsockopt,
        (2, SeccompCmpOp::Eq, libc::SO_PEERGROUPS as u64),
        libc::ENOPROTOOPT,
    );
    deny(command, libc::SYS_openat2, libc::ENOSYS);
    deny(command, libc::SYS_io_uring_setup, libc::ENOSYS);
}

fn mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o777
}

#[test]
fn a_daemon_serves_its_own_user_and_says_so() {
    let (daemon, bytes) = (Daemon::with(sandbox), random(1, 3 * MIB + 5));
    daemon.put("a", &bytes);
    daemon.command("cp data:a data:b").succeeds();
    assert_same(&daemon.get("b"), &bytes);
    assert_eq!((mode(&daemon.socket), mode(daemon.socket.with_extension("sock.fd"))), (0o600, 0o600));
    assert!(!daemon.client().as_async().daemon().acts_as_callers);
    assert_mentions(&daemon.log(), &["cannot say who is calling", "only its own user", "openat2"]);
}

#[test]
fn another_user_is_refused_even_if_the_socket_is_opened_up() {
    require!(is_root(), NOT_ROOT);
    let daemon = Daemon::with(sandbox);
    shell(&daemon, BOB, "$0 status").fails(1, &["Permission denied"]);
    fs::set_permissions(&daemon.socket, Permissions::from_mode(0o666)).unwrap();
    shell(&daemon, BOB, "$0 status").fails(1, &["only its own user"]);
}

#[test]
fn a_daemon_that_would_let_others_in_does_not_start() {
    let run = tempfile::tempdir_in("/tmp").unwrap();
    let serve = |settings: &str| {
        fs::write(run.path().join("toml"), settings).unwrap();
        let mut serve = command();
        sandbox(serve.args(["serve", "--config=toml"]).current_dir(&run));
        serve
    };
    let cause = "cannot say who is calling";
    serve("socket = 's'\nsocket_group = 0").fails(1, &[cause, "socket_group", "remove that setting"]);
    serve("socket = 's'\nsocket_mode = '0660'").fails(1, &[cause, "socket_mode", "remove that setting"]);
    serve("socket = 's'\nsocket_mode = '0606'").arg("--check").fails(1, &[cause, "socket_mode"]);
    serve("socket = 's'\nsocket_mode = '0600'").arg("--check").succeeds();
    serve("").arg("--socket=@gpuferry-sandbox-test").fails(1, &[cause, "abstract socket", "--socket"]);

    // Like a filesystem without permissions, this reports success and changes nothing.
    let mut ignored = serve("socket = 's'");
    deny(&mut ignored, libc::SYS_fchmod, 0);
    ignored.fails(1, &[cause, "does not keep a socket private"]);

    let mut activated = Command::new("sh");
    activated
        .args(["-c", r#"LISTEN_PID=$$ LISTEN_FDS=1 exec "$0" serve --socket s 3</dev/null"#])
        .arg(program());
    sandbox(activated.env("STATE_DIRECTORY", "/dev/null/no-profiles").current_dir(&run));
    activated.fails(1, &[cause, "systemd's sockets", "without a socket unit"]);
    assert_eq!(names_in(run.path()), ["toml"]);
}

#[test]
fn a_private_daemon_listens_on_private_files_and_removes_them() {
    require!(no_system_daemon(), "a daemon is running under /run/gpuferry");
    let (temporary, directory) = (tempfile::tempdir_in("/tmp").unwrap(), scratch());
    let mut write = command();
    sandbox(write.arg("write").arg(directory.path().join("f")).env("TMPDIR", temporary.path()));
    let mut write = write.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(write.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("only its own user")));
    let modes = names_in(temporary.path()).into_iter().map(|name| mode(temporary.path().join(name)));
    assert_eq!(Vec::from_iter(modes), [0o600; 2]);

    std::io::Write::write_all(&mut write.stdin.take().unwrap(), b"abc").unwrap();
    assert!(write.wait().unwrap().success());
    assert_eq!(fs::read(directory.path().join("f")).unwrap(), b"abc");
    assert_eq!(names_in(temporary.path()), [""; 0]);
}

/// What each read and write of each path gives, and then what is in the folder's files.
fn outcomes(daemon: &Daemon, outside: &Path) -> Vec<String> {
    fs::create_dir_all(daemon.path("a/b")).unwrap();
    ["f", "a/f", "a/b/f"].iter().for_each(|name| drop(daemon.put(name, format!("{name:5}").as_bytes())));
    let climbing = format!("../{}", outside.file_name().unwrap().display());
    let returning = format!("../{}/f", daemon.directory.file_name().unwrap().display());
    let links = [
        ("link", "a/b/f"),
        ("way", "a/b"),
        ("slash", "a/b/"),
        ("a/b/up", "../../f"),
        ("a/b/top", "../.."),
        ("a/b/over", "../../.."),
        ("dangling", "a/made"),
        ("loop", "loop"),
        ("out", &climbing),
        ("made-outside", &format!("{climbing}/new")),
        ("absolute", outside.to_str().unwrap()),
        ("returning", &returning),
    ];
    links.iter().for_each(|(name, target)| symlink(target, daemon.path(name)).unwrap());
    rustix::fs::mkfifoat(rustix::fs::CWD, daemon.path("fifo"), rustix::fs::Mode::RWXU).unwrap();
    let paths = "f ./f a//b/./f a/b/../f a/.. .. a/../.. a/../../f f/f f/.. missing/../f way/f way/../f slash/f \
        way/up way/top/f way/top/../f way/over/f out/secret out/new absolute/secret absolute/new / /f a/new fifo";
    let paths = paths.split(' ').chain(links.iter().map(|link| link.0));

    let (client, mut outcomes) = (daemon.client(), Vec::new());
    for (index, path) in paths.enumerate() {
        let (file, mut bytes) = (FileRef::in_folder("data", path), [0; 5]);
        let read = client.read_into(&file, 0, &mut bytes).map(|_| bytes).map_err(|error| error.to_string());
        outcomes.push(format!("read {path}: {read:?}"));
        for mode in [WriteMode::InPlace, WriteMode::Sync, WriteMode::Atomic] {
            let write = Transfer::write(&file).segment(0, &Buffer::from(vec![index as u8; 5])).mode(mode);
            let written = client.run(write).map(|done| done.bytes).map_err(|error| error.to_string());
            outcomes.push(format!("{mode:?} {path}: {written:?}"));
        }
    }
    outcomes.extend(["f", "a/f", "a/b/f", "a/made", "a/new"].map(|name| format!("{:?}", daemon.get(name))));
    outcomes
}

#[test]
fn without_openat2_paths_resolve_as_with_it() {
    let outside = scratch();
    fs::write(outside.path().join("secret"), "secret").unwrap();
    let expected = outcomes(&Daemon::start(), outside.path());
    for errno in [libc::ENOSYS, libc::EPERM] {
        let daemon = Daemon::with(|serve| deny(serve, libc::SYS_openat2, errno));
        for (walked, expected) in outcomes(&daemon, outside.path()).iter().zip(&expected) {
            assert_eq!(walked, expected);
        }
        assert_mentions(&daemon.log(), &["one component at a time"]);
    }
    assert_eq!(names_in(outside.path()), ["secret"]);
    assert_eq!(fs::read(outside.path().join("secret")).unwrap(), b"secret");
}

#[test]
fn without_openat2_another_users_link_in_a_shared_directory_is_not_followed() {
    require!(is_root(), NOT_ROOT);
    let daemon = Daemon::with(sandbox);
    daemon.put("f", b"x");
    symlink("f", daemon.path("link")).unwrap();
    lchown(daemon.path("link"), Some(BOB), None).unwrap();
    daemon.command("read data:link").succeeds();
    fs::set_permissions(&daemon.directory, Permissions::from_mode(0o1777)).unwrap();
    daemon.command("read data:link").fails(1, &["Permission denied"]);
}

#[test]
fn without_openat2_cufile_accepts_a_folders_file() {
    require!(cuda::on_double(), cuda::NOT_DOUBLE);
    let (daemon, bytes) = (Daemon::with(sandbox), random(2, MIB));
    let (file, buffer) = (daemon.put("f", &bytes), Buffer::new(Device::Gpu(0), MIB).unwrap());
    daemon.client().run(Transfer::read(file).segment(0, &buffer).route(Route::Gds)).unwrap();
    assert_same(&contents(&buffer), &bytes);
}
