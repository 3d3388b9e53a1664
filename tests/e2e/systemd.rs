//! What systemd asks of the daemon, against a stand-in. `tests/vm` has the real one.

use std::{
    fs,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{net::UnixDatagram, process::CommandExt},
    },
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use gpuferry_client::{Buffer, Device, Open, Options, Transfer, blocking::Client};
use gpuferry_os::socket::{self, SocketType};
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{daemon::Daemon, *};

fn hears(notifications: &UnixDatagram, wanted: &str) -> bool {
    let mut message = [0; 256];
    std::iter::from_fn(|| notifications.recv(&mut message).ok().map(|len| message[..len].to_vec()))
        .any(|message| message.starts_with(wanted.as_bytes()))
}

#[test]
fn passed_sockets_outlast_the_daemon() {
    let (run, data) = (tempfile::tempdir_in("/tmp").unwrap(), scratch());
    let listen = |name: &str, kind| -> OwnedFd {
        let listener = socket::new(kind).unwrap();
        rustix::net::bind(&listener, &socket::address(&run.path().join(name)).unwrap()).unwrap();
        rustix::net::listen(&listener, 8).unwrap();
        rustix::io::fcntl_dupfd_cloexec(listener, 10).unwrap()
    };
    let listeners = [listen("s.fd", SocketType::SEQPACKET), listen("s", SocketType::STREAM)];
    let serve = |count: &str| {
        let (mut shell, numbers) = (Command::new("sh"), listeners.each_ref().map(AsRawFd::as_raw_fd));
        shell.args(["-c", r#"LISTEN_PID=$$ exec "$0" serve --socket unused --folder data=."#]).arg(program());
        // SAFETY: dup2 is safe after a fork, and replaces only the child's descriptors.
        unsafe {
            shell.pre_exec(move || {
                Ok(numbers.iter().zip(3..).for_each(|(&from, to)| _ = libc::dup2(from, to)))
            })
        };
        shell.env("LISTEN_FDS", count).env("STATE_DIRECTORY", run.path()).current_dir(&data);
        shell
    };
    serve("1").fails(2, &["ListenStream"]);

    let mut daemon = serve("2").stderr(Stdio::null()).spawn().unwrap();
    let client = Client::connect_with(Options::at(run.path().join("s"))).unwrap();
    for signal in [Signal::KILL, Signal::TERM] {
        client.write_from("data:f", 0, format!("{signal:?}").as_bytes()).unwrap();
        kill_process(Pid::from_child(&daemon), signal).unwrap();
        daemon.wait().unwrap();
        daemon = serve("2").stderr(Stdio::null()).spawn().unwrap();
    }
    client.write_from("data:g", 0, b"last").unwrap();
    daemon.kill().unwrap();
    daemon.wait().unwrap();
    assert_eq!(names_in(data.path()), ["f", "g"]);
}

#[test]
fn the_watchdog_is_fed_only_while_the_io_threads_answer() {
    let run = tempfile::tempdir_in("/tmp").unwrap();
    let notifications = UnixDatagram::bind(run.path().join("notify")).unwrap();
    notifications.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let mut daemon = Daemon::on_mount(None, |serve| {
        serve.env("NOTIFY_SOCKET", run.path().join("notify")).env("WATCHDOG_USEC", "200000");
    });
    assert!(hears(&notifications, "READY=1") && hears(&notifications, "WATCHDOG=1"));

    let threads = names_in(format!("/proc/{}/task", daemon.child.id()).as_ref());
    let is_io = |thread: &&String| {
        fs::read_to_string(format!("/proc/{thread}/comm")).is_ok_and(|it| it.starts_with("io-"))
    };
    let thread: i32 = threads.iter().find(is_io).unwrap().parse().unwrap();
    // SAFETY: these requests stop and resume one thread of the test's own child, and take no pointer.
    let trace = |request| unsafe { libc::ptrace(request, thread, 0, 0) } == 0;
    assert!(trace(libc::PTRACE_SEIZE) && trace(libc::PTRACE_INTERRUPT));
    let complaints = || daemon.log().matches("does not answer").count();
    notifications.set_nonblocking(true).unwrap();
    eventually("the thread is stopped", || process_status(thread as u32, "State").starts_with('t'));
    let before = complaints();
    eventually("it is missed", || (hears(&notifications, "nothing"), complaints() > before + 1).1);
    let before = complaints();
    eventually("it is missed again", || complaints() > before + 2);
    assert!(!hears(&notifications, "WATCHDOG=1"));

    assert!(trace(libc::PTRACE_DETACH));
    eventually("it is fed again", || hears(&notifications, "WATCHDOG=1"));
    daemon.signal(Signal::TERM);
    eventually("it says that it stops", || hears(&notifications, "STOPPING=1"));
    assert!(daemon.child.wait().unwrap().success());
}

#[test]
fn a_reload_changes_the_folders_under_a_running_client() {
    let (first, second, config) = (scratch(), scratch(), tempfile::NamedTempFile::new().unwrap());
    let folder =
        |name: &str, path: &tempfile::TempDir| format!("[folders.{name}]\npath = {:?}\n", path.path());
    fs::write(&config, folder("first", &first)).unwrap();
    let daemon = Daemon::with(|serve| _ = serve.arg("--config").arg(config.path()));
    let reload = |text: String, logged: &str| {
        fs::write(&config, text).unwrap();
        daemon.signal(Signal::HUP);
        eventually(logged, || daemon.log().contains(logged));
    };
    let (client, buffer) = (daemon.impatient_client(), Buffer::new(Device::Host, 3).unwrap());
    client.write_from("first:f", 0, b"abc").unwrap();
    let open = client.open(Open::read("first:f")).unwrap();

    reload(folder("second", &second) + "[folders.third]\npath = '/no/such'", "nothing was reloaded");
    command().args(["serve", "--check", "--config"]).arg(config.path()).fails(1, &["folder third"]);
    client.write_from("first:g", 0, b"abc").unwrap();

    reload(format!("drain_seconds = 3\n{}", folder("second", &second)), "only after a restart");
    command().args(["serve", "--check", "--config"]).arg(config.path()).succeeds();
    eventually("the client knows", || client.write_from("second:f", 0, b"new").is_ok());
    assert_fails(client.write_from("first:g", 0, b"x"), libc::ENOENT, &["serves data, second"]);
    client.write_from(first.path().join("h"), 0, b"by descriptor").unwrap();
    client.run(Transfer::read(&open).segment(0, &buffer)).unwrap();
    assert_eq!(contents(&buffer), b"abc");
}

#[test]
fn a_waiting_path_does_not_follow_its_folders_name_to_another_directory() {
    let (first, second, config) = (scratch(), scratch(), tempfile::NamedTempFile::new().unwrap());
    let settings = |path: &tempfile::TempDir| {
        format!("[limits]\ncredits = 64\n[folders.slow]\npath = {:?}\nbytes_per_second = '1M'\n", path.path())
    };
    fs::write(&config, settings(&first)).unwrap();
    let daemon = Daemon::with(|serve| _ = serve.arg("--config").arg(config.path()));
    let (client, buffer) = (daemon.impatient_client(), Buffer::new(Device::Host, 64 << 20).unwrap());
    // It takes all of its filesystem's credits, for a minute.
    let long = client.submit(Transfer::write("slow:long").segment(0, &buffer));
    eventually("it has begun", || first.path().join("long").exists());
    let waiting = client.submit(Transfer::write(first.path().join("f")).segment(0, buffer.slice(0, 3)));
    std::thread::sleep(std::time::Duration::from_millis(200));

    fs::write(&config, settings(&second)).unwrap();
    daemon.signal(Signal::HUP);
    eventually("the client knows", || {
        client.as_async().local_path(&"slow:f".into()).is_ok_and(|path| path.starts_with(second.path()))
    });
    long.cancel();
    waiting.wait().unwrap();
    assert!(first.path().join("f").exists() && !second.path().join("f").exists());
}

#[test]
fn the_example_configuration_holds_with_every_setting_on() {
    let directory = scratch();
    let example = include_str!("../../deploy/gpuferry.toml").lines();
    let settings = example.filter(|line| !line.starts_with("# ")).map(|line| line.trim_start_matches('#'));
    let text = Vec::from_iter(settings).join("\n").replace("/mnt/nvme0", ".").replace("\"adm\"", "0");
    fs::write(directory.path().join("c.toml"), &text).unwrap();
    command().args(["serve", "--check", "--config=c.toml"]).current_dir(&directory).succeeds();
    assert!(text.contains("\n[folders.nvme0]"));
}

#[test]
fn a_folder_follows_a_drive_that_is_mounted_late() {
    follow_a_late_mount(|_| {});
}

pub fn follow_a_late_mount(adjust: fn(&mut Command)) {
    require!(is_root() && daemon::can_mount(), "it needs to mount a filesystem");
    let daemon = Daemon::on_mount(Some("true"), adjust);
    let (client, pid) = (daemon.client(), daemon.child.id().to_string());
    let inside = Path::new("/").join(daemon.directory.strip_prefix(format!("/proc/{pid}/root")).unwrap());
    Command::new("nsenter").args(["-m", "-t", &pid, "mount", "-t", "ramfs", "none"]).arg(&inside).succeeds();
    eventually("it has noticed", || daemon.log().contains("reloaded"));
    client.write_from("data:f", 0, b"on top").unwrap();
    assert!(daemon.get("f") == b"on top" && names_in(&inside).is_empty());

    Command::new("nsenter").args(["-m", "-t", &pid, "umount", "--lazy"]).arg(&inside).succeeds();
    std::thread::sleep(STRAGGLER_TIME);
    client.write_from("data:g", 0, b"not beneath").unwrap();
    assert!(names_in(&inside).is_empty());
}
