//! `watch`, `top`, `status --inflight` and the log of stalls.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use gpuferry_client::{Buffer, Device, Open, Transfer, WriteMode};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::{daemon::Daemon, terminal::Terminal, *};

/// Starts a command, and waits for the line that says that it is looking.
pub fn looking(command: &mut Command) -> Child {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("Watching") || line.starts_with("Recording")));
    child
}

pub const HOSTILE: &str = "a\"b\\\n\x1b[2J\u{9b}\u{202e}c";

#[track_caller]
pub fn assert_inert(text: &str) {
    assert!(!text.contains(['\x1b', '\u{9b}', '\u{202e}']), "{text:?}");
}

#[test]
fn watch_prints_what_passes_its_filters() {
    let daemon = Daemon::configured("[folders.other]\npath = '/dev/shm'");
    let watchers =
        ["", " --json", " --json --job loader --device host --folder data", " --json --min-duration 1h"]
            .map(|flags| looking(&mut daemon.command(&format!("watch --count 2{flags}"))));
    let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, 8192).unwrap());
    client.run(Transfer::write(format!("data:{HOSTILE}")).segment(0, &buffer).mode(WriteMode::Sync)).unwrap();
    client.run(Transfer::read("other:gpuferry-missing").segment(0, &buffer)).unwrap_err();
    daemon.put("f", b"abc");
    (0..2).for_each(|_| _ = daemon.command("read f").env("GPUFERRY_JOB", "loader").succeeds());

    let [text, all, filtered, mut silent] = watchers;
    let [text, all, filtered] =
        [text, all, filtered].map(|it| String::from_utf8(it.wait_with_output().unwrap().stdout).unwrap());
    assert_eq!(text.lines().count(), 2);
    assert_mentions(
        &text,
        &[
            r#"write 8.00 KiB data:a"b\\n\u{1b}"#,
            "by host",
            "storage ",
            "sync ",
            "FAILED: cannot open other:",
        ],
    );
    let events: Vec<Value> =
        all.lines().chain(filtered.lines()).map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(
        (&events[0]["path"], &events[0]["bytes"], &events[1]["errno"]),
        (&HOSTILE.into(), &8192.into(), &libc::ENOENT.into())
    );
    assert!(events[0]["sync_seconds"].as_f64() > Some(0.0) && events[0]["drive"] != "");
    assert!(events[2..].iter().all(|event| event["job"] == "loader" && event["path"] == "f"), "{filtered}");
    assert_inert(&(text + &all));
    silent.kill().unwrap();
    assert!(silent.wait_with_output().unwrap().stdout.is_empty());
    daemon.command("watch --folder dada").fails(1, &["unknown folder 'dada'", "data, other"]);
}

#[test]
fn a_stopped_watcher_is_told_what_it_missed_and_follows_a_restart() {
    let mut daemon = Daemon::start();
    let mut watch = looking(&mut daemon.command("watch --json"));
    kill_process(Pid::from_child(&watch), Signal::STOP).unwrap();
    let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, 1).unwrap());
    let file = client.open(Open::read(daemon.put("f", b"x"))).unwrap();
    let pending =
        Vec::from_iter((0..30_000).map(|_| client.submit(Transfer::read(&file).segment(0, &buffer))));
    pending.into_iter().for_each(|it| drop(it.wait().unwrap()));

    kill_process(Pid::from_child(&watch), Signal::CONT).unwrap();
    let mut events = BufReader::new(watch.stdout.take().unwrap())
        .lines()
        .map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let (mut seen, mut missed) = (0, 0);
    while seen + missed < 30_000 {
        missed += events.next().unwrap()["missed"].as_u64().unwrap();
        seen += 1;
    }
    assert!(seen + missed == 30_000 && missed > 0, "{seen} and {missed}");

    daemon.stop(Signal::KILL);
    daemon.restart();
    let next = std::thread::spawn(move || events.next().unwrap());
    eventually("it watches again", || {
        client.run(Transfer::read(daemon.put("g", b"y")).segment(0, &buffer)).is_ok() && next.is_finished()
    });
    assert_eq!(next.join().unwrap()["path"], "g");
    watch.kill().unwrap();
    watch.wait().unwrap();
}

/// Runs `top` in a terminal of 80 columns until it has drawn these texts.
pub fn assert_top_shows(daemon: &Daemon, texts: &[&str]) {
    let mut top = Terminal::run(&daemon.command("top"), 80);
    texts.iter().for_each(|text| drop(top.line_with(&[text])));
    top.press("q");
    top.finish();
}

/// Thaws the daemon's own mount when dropped, however the test ends.
struct Frozen<'a>(&'a Daemon);

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let _ = Command::new("fsfreeze").arg("--unfreeze").arg(&self.0.directory).status();
    }
}

#[test]
fn work_on_a_frozen_mount_is_listed_shown_and_logged() {
    require!(is_root(), "it needs to mount a loop device");
    let config = tempfile::NamedTempFile::new().unwrap();
    fs::write(&config, "stall_seconds = 1").unwrap();
    let mount = r#"truncate -s 64M "$0/image" && mkfs.ext4 -q "$0/image" && mount -o loop "$0/image" "$0""#;
    let daemon = Daemon::on_mount(Some(mount), |serve| _ = serve.arg("--config").arg(config.path()));
    let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, MIB).unwrap());
    let file = client.open(Open::write(format!("data:{HOSTILE}"), WriteMode::InPlace)).unwrap();
    assert!(daemon.directory.join("lost+found").exists(), "only the test's own filesystem may be frozen");

    let frozen = Frozen(&daemon);
    Command::new("fsfreeze").arg("--freeze").arg(&daemon.directory).succeeds();
    let write = client.submit(Transfer::write(&file).segment(0, &buffer));
    eventually("the write is logged", || daemon.log().contains("stage=storage"));
    let mut other = daemon.command("write data:new").env("GPUFERRY_JOB", "saver\n").spawn().unwrap();
    eventually("the open is logged", || daemon.log().contains("stage=opening"));

    let listed = daemon.command("status --inflight --json").json();
    let fields = |index: usize| {
        ["path", "stage", "direction"].map(|key| listed["inflight"][index][key].as_str().unwrap())
    };
    assert_eq!((fields(0), fields(1)), ([HOSTILE, "storage", "write"], ["new", "opening", "write"]));
    assert_eq!(listed["inflight"][1]["drive"], listed["inflight"][0]["drive"]);
    assert!(listed["count"] == 2 && listed["inflight"][0]["idle_seconds"].as_f64() > Some(2.0), "{listed}");
    let text = String::from_utf8(daemon.command("status --inflight").succeeds().stdout).unwrap();
    assert_mentions(&text, &["storage", "loop", "write 1.00 MiB 0%", r"saver\n", "data:new", "2 unfinished"]);
    assert_inert(&(text + &daemon.log()));
    assert_eq!(daemon.log().matches("no progress").count(), 2);

    assert_top_shows(&daemon, &["opening", "data:new", "loop"]);

    drop(frozen);
    assert!(write.wait().is_ok() && other.wait().unwrap().success());
    assert_eq!(daemon.command("status --inflight").succeeds().stdout, b"0 unfinished\n");
    daemon.command("top").fails(1, &["needs a terminal"]);
}

#[test]
fn all_of_the_hosts_daemons_are_watched() {
    require!(daemon::can_mount(), "it needs to mount a filesystem");
    let directory = scratch();
    let script = r#"mount -t tmpfs none /run || exit
        "$0" watch 2>none && exit 1
        mkdir /run/gpuferry
        for node in 0 1; do
            "$0" serve --socket /run/gpuferry/node$node.sock 2>/dev/null & daemons="$daemons $!"
            until "$0" --socket /run/gpuferry/node$node.sock status >/dev/null 2>&1; do sleep 0.01; done
        done
        timeout 60 "$0" watch --json --count 2 2>started & watch=$!
        until grep -qs Watching started; do sleep 0.01; done
        for node in 0 1; do echo x | "$0" --socket /run/gpuferry/node$node.sock write f; done
        wait $watch; kill $daemons; wait; cat none"#;
    let mut shell = Command::new("unshare");
    shell.args([if is_root() { "-m" } else { "-Urm" }, "sh", "-c", script]).arg(program());
    let output = shell.env_remove("GPUFERRY_SOCKET").current_dir(&directory).succeeds();
    assert_mentions(
        &String::from_utf8(output.stdout).unwrap(),
        &[r#""daemon":"node0""#, r#""daemon":"node1""#, "no daemon is running"],
    );
}
