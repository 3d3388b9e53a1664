//! `gpuferry job`, and the keys and figures of `top`.

use std::{
    fs::{self, File},
    io::Write,
    path::Path,
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use gpuferry_client::{
    Buffer, Copier, Device, Open, Priority, Transfer, WriteMode,
    blocking::Client,
    proto::{self, steer_job_request::Action},
};
use rustix::process::Signal;
use serde_json::Value;

use crate::observe::{HOSTILE, assert_inert};
use crate::support::{daemon::Daemon, terminal::Terminal, *};
use crate::users::{ALICE, BOB, NOT_ROOT, TEAM, set_mode, shell};

const CAROL: u32 = 41003;
const CANCEL: Action = Action::Cancel(proto::CancelJob {});

/// A client that is killed when this is dropped.
struct Process(Child);

impl Process {
    fn start(command: &mut Command, label: &str) -> Self {
        let command = command.env("GPUFERRY_JOB", label).stdin(Stdio::piped());
        Self(command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap())
    }

    fn pid(&self) -> String {
        self.0.id().to_string()
    }

    #[track_caller]
    fn assert_fails_with(mut self, parts: &[&str]) {
        drop(self.0.stdin.take());
        assert_mentions(&std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap(), parts);
        assert_eq!(self.0.wait().unwrap().code(), Some(1));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Dropping a client waits for its transfers, which would hold up a test that has failed.
struct CancelOnDrop(gpuferry_client::Pending);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// A file that takes minutes to read, and no space.
fn endless_file(path: &Path) {
    File::create(path).unwrap().set_len(1 << 42).unwrap();
    set_mode(path, 0o644);
}

/// A process that has moved no byte may not have sent its label yet.
fn job_of(client: &Client, pid: u32) -> proto::Job {
    let find = || {
        client
            .jobs(Duration::ZERO)
            .unwrap()
            .into_iter()
            .find(|it| it.processes.iter().any(|it| it.pid == pid && it.bytes > 0))
    };
    eventually("the job is listed", || find().is_some());
    find().unwrap()
}

/// A job's MiB a second in these daemons together.
fn rate_of(clients: &[&Client], id: &str, seconds: f64) -> f64 {
    let bytes = || -> u64 {
        let jobs = clients.iter().flat_map(|client| client.jobs(Duration::ZERO).unwrap());
        jobs.filter(|job| job.id == id).map(|job| job.bytes()).sum()
    };
    let (started, before) = (Instant::now(), bytes());
    sleep(Duration::from_secs_f64(seconds));
    (bytes() - before) as f64 / MIB as f64 / started.elapsed().as_secs_f64()
}

/// A busy machine can keep a job from reaching its limit for a while, but can never take it above.
#[track_caller]
fn assert_held_to(mebibytes: f64, clients: &[&Client], id: &str) {
    sleep(Duration::from_secs(1));
    eventually("the job reaches its limit", || {
        let rate = rate_of(clients, id, 2.0);
        println!("limited to {mebibytes} MiB/s, the job moved {rate:.1}");
        assert!(rate < 1.1 * mebibytes, "{rate} MiB/s");
        rate > 0.9 * mebibytes
    });
}

#[test]
fn an_operator_finds_limits_restores_and_cancels_a_job_and_another_user_cannot() {
    require!(is_root(), NOT_ROOT);
    let (_alone, shared) = (take_the_machine(), tempfile::tempdir_in("/tmp").unwrap());
    set_mode(&shared, 0o777);
    let config = shared.path().join("toml");
    fs::write(&config, format!("operator_group = {TEAM}\npeer_directory = 'peers'")).unwrap();
    let configure = |serve: &mut Command| _ = serve.arg("--config").arg(&config);
    let [first, mut second] = [0; 2].map(|_| Daemon::with(configure));
    set_mode(&first.directory, 0o777);
    let passed = shared.path().join("passed");
    [first.path("a"), first.path("b"), passed.clone()].iter().for_each(|path| endless_file(path));

    // Bob's job uses both daemons, one of them by a passed descriptor, and has an atomic write open.
    let heavy = Process::start(&mut shell(&first, BOB, "exec $0 read data:a"), "heavy");
    let sibling =
        Process::start(&mut shell(&second, BOB, &format!("exec $0 read {}", passed.display())), "heavy");
    let mut writer = Process::start(&mut shell(&first, BOB, "exec $0 write data:checkpoint"), "heavy");
    writer.0.stdin.as_mut().unwrap().write_all(&vec![1; 9 * MIB]).unwrap();
    let light = Process::start(&mut shell(&first, CAROL, "exec $0 read data:b"), "light");
    let (one, two) = (first.client(), second.client());
    let id = job_of(&one, heavy.0.id()).id;
    assert_eq!(job_of(&two, sibling.0.id()).id, id);

    let listed = |uid| shell(&first, uid, "$0 job list --json").json().as_array().unwrap().clone();
    let with_label = |jobs: &[Value], label: &str| jobs.iter().find(|job| job["label"] == label).cloned();
    job_of(&one, light.0.id());
    shell(&first, CAROL, "$0 job limit light 4M").succeeds();
    let top = &listed(ALICE)[0];
    assert_eq!(
        (&top["id"], &top["user"], &top["pids"][0]),
        (&id.as_str().into(), &"41002".into(), &heavy.0.id().into())
    );
    assert!(
        top["command"].as_str().unwrap().ends_with("read data:a") && top["bytes"].as_u64() > Some(0),
        "{top}"
    );
    assert!(with_label(&listed(CAROL), "heavy").is_none() && with_label(&listed(CAROL), "light").is_some());

    for action in ["limit JOB 1M", "limit JOB none", "priority JOB bulk", "cancel JOB"] {
        for job in [&id, &heavy.pid()] {
            shell(&first, CAROL, &format!("$0 job {}", action.replace("JOB", job)))
                .fails(1, &["operator_group"]);
        }
    }
    let said = shell(&first, ALICE, &format!("$0 job limit {} 100M", heavy.pid())).succeeds().stdout;
    assert_mentions(&String::from_utf8(said).unwrap(), &[&id[..8], "heavy", "is limited to 100M/s"]);
    assert_held_to(100.0, &[&one, &two], &id);
    assert!(
        [&one, &two].iter().all(|daemon| rate_of(&[daemon], &id, 0.5) > 0.0),
        "one daemon took the whole limit"
    );

    // Its user cannot get out of that, even with a new label, and a restart does not lift it.
    for rate in ["none", "1G"] {
        shell(&first, BOB, &format!("$0 job limit heavy {rate}")).fails(1, &["only an operator can lift"]);
    }
    let renamed = Process::start(&mut shell(&first, BOB, "exec $0 read data:b"), "innocent");
    assert_eq!(job_of(&one, renamed.0.id()).id, id);
    drop(renamed);
    second.stop(Signal::KILL);
    second.restart_with(configure);
    let two = second.client();
    assert_eq!(job_of(&two, sibling.0.id()).controls.unwrap().operator_bytes_per_second, 100 << 20);
    assert_held_to(100.0, &[&one, &two], &id);

    shell(&first, ALICE, "$0 job limit heavy none").succeeds();
    eventually("both daemons run free", || [&one, &two].iter().all(|it| rate_of(&[it], &id, 0.5) > 120.0));

    assert_eq!(names_in(&first.directory).len(), 3, "the atomic write has its temporary");
    shell(&first, ALICE, &format!("$0 job cancel {}", &id[..8])).succeeds();
    eventually("the temporary goes, although its writer is idle", || {
        names_in(&first.directory) == ["a", "b"]
    });
    [heavy, sibling, writer]
        .into_iter()
        .for_each(|it| it.assert_fails_with(&["was cancelled by user 41001"]));
    assert_eq!(names_in(&first.directory), ["a", "b"]);
    shell(&first, BOB, "echo again | $0 write data:checkpoint").env("GPUFERRY_JOB", "heavy").succeeds();
    assert!(with_label(&listed(ALICE), "light").is_some());
    drop(light);

    let log = first.log();
    for action in ["limit to 100M/s", "lift the limit", "cancel"] {
        let is_it =
            |line: &&str| line.contains("steered a job") && line.contains(&format!("action=\"{action}\""));
        assert_mentions(log.lines().find(is_it).unwrap(), &[&id, "uid=41002", "by_uid=41001"]);
    }
    assert_mentions(log.lines().find(|it| it.contains("refused to steer")).unwrap(), &["by_uid=41002"]);
}

#[test]
fn the_daemon_itself_refuses_another_users_request() {
    if let Some((client, id)) = child::as_child() {
        assert!(client.jobs(Duration::ZERO).unwrap().is_empty());
        for action in [CANCEL, Action::BytesPerSecond(1 << 20), Action::Priority(2)] {
            assert_fails(client.steer_job(&id, action), libc::ESRCH, &["only operators"]);
        }
        return;
    }
    require!(is_root(), NOT_ROOT);
    let daemon = Daemon::start();
    let client = daemon.client();
    client.write_from("data:f", 0, b"x").unwrap();
    let id = job_of(&client, std::process::id()).id;
    child::Helper::of(&mut crate::users::child_as(&daemon, BOB, &id)).finish();
    client.write_from("data:f", 0, b"y").unwrap();
}

#[test]
fn a_lone_daemon_keeps_a_limit_and_a_cancel_through_a_restart() {
    let mut daemon = Daemon::start();
    endless_file(&daemon.path("a"));
    let limited = Process::start(&mut daemon.command("read a"), HOSTILE);
    let id = job_of(&daemon.client(), limited.0.id()).id;
    daemon.command(&format!("job limit {id} 20MB/s")).succeeds();
    // The same user's job with another label is not touched, and stays cancelled although it was idle meanwhile.
    let mut idle = Process::start(&mut daemon.command("write out"), "idle");
    idle.0.stdin.as_mut().unwrap().write_all(&vec![1; 9 * MIB]).unwrap();
    assert_eq!(job_of(&daemon.client(), idle.0.id()).controls, None);
    daemon.command("job cancel idle").succeeds();

    daemon.stop(Signal::KILL);
    daemon.restart();
    job_of(&daemon.client(), limited.0.id());
    assert_held_to(20.0, &[&daemon.client()], &id);
    idle.assert_fails_with(&["was cancelled by"]);
    assert_eq!(names_in(&daemon.directory), ["a"]);

    drop(limited);
    let table = String::from_utf8(daemon.command("job list").succeeds().stdout).unwrap();
    assert_mentions(&table, &[&id[..8], "20.0M/s", r"\u{1b}[2J"]);
    let json = String::from_utf8(daemon.command("job list --json").succeeds().stdout).unwrap();
    assert_inert(&(table + &json + &daemon.log()));
    daemon.command(&format!("job limit {id} none")).succeeds();
    eventually("the job is forgotten", || daemon.command("job list --json").json() == serde_json::json!([]));
    daemon.command("job limit 1 100").fails(2, &["as in 100M"]);
    daemon.command("job priority 1 urgent").fails(2, &["normal, bulk, none"]);
}

#[test]
fn no_change_that_a_user_may_make_takes_a_job_above_its_limit() {
    let daemon = Daemon::start();
    endless_file(&daemon.path("a"));
    let (job, client) = (Process::start(&mut daemon.command("read a"), "job"), daemon.client());
    let id = job_of(&client, job.0.id()).id;
    let limit = |mebibytes: u64| Action::BytesPerSecond(mebibytes << 20);
    client.steer_job(&id, limit(20)).unwrap();
    sleep(Duration::from_secs(1));
    std::thread::scope(|scope| {
        let rate = scope.spawn(|| rate_of(&[&client], &id, 2.0));
        for action in [limit(19), Action::Priority(0), limit(20)].into_iter().cycle() {
            client.steer_job(&id, action).unwrap();
            if rate.is_finished() {
                break;
            }
        }
        let rate = rate.join().unwrap();
        assert!(rate < 22.0, "{rate} MiB/s");
    });
}

#[test]
fn a_new_process_joins_the_strictest_held_job_and_leaves_it_when_that_is_lifted() {
    require!(is_root(), NOT_ROOT);
    let daemon = Daemon::start();
    set_mode(&daemon.directory, 0o777);
    endless_file(&daemon.path("a"));
    let (start, client) =
        (|label| Process::start(&mut shell(&daemon, BOB, "exec $0 read data:a"), label), daemon.client());
    let earlier = ["demoted", "limited"].map(start);
    let [demoted, limited] = earlier.each_ref().map(|it| job_of(&client, it.0.id()).id);
    daemon.command(&format!("job priority {demoted} bulk")).succeeds();
    daemon.command(&format!("job limit {limited} 4M")).succeeds();
    sleep(Duration::from_millis(50));
    let later = start("later");
    assert_eq!(job_of(&client, later.0.id()).id, limited);
    daemon.command(&format!("job priority {demoted} none")).succeeds();
    daemon.command(&format!("job limit {limited} none")).succeeds();
    assert_eq!(job_of(&client, later.0.id()).label, "later");
}

#[test]
fn a_cancel_spares_a_process_with_no_label_that_had_not_used_a_file() {
    let daemon = Daemon::start();
    endless_file(&daemon.path("a"));
    let (hog, bystander) = (Process::start(&mut daemon.command("read a"), ""), daemon.client());
    let job = job_of(&bystander, hog.0.id());
    daemon.command(&format!("job cancel {}", hog.pid())).succeeds();
    hog.assert_fails_with(&["was cancelled by"]);
    bystander.write_from("data:checkpoint", 0, b"saved").unwrap();
    assert_eq!(job_of(&bystander, std::process::id()).id, job.id);
}

#[test]
fn a_limit_covers_rings_and_a_cancel_ends_waiting_transfers_at_once() {
    let daemon = Daemon::start();
    let (client, operator, buffer) =
        (daemon.client(), daemon.client(), Buffer::new(Device::Host, 4096).unwrap());
    let file = client.open(Open::read(daemon.put("f", &random(1, 4096)))).unwrap();
    let read = || Transfer::read(&file).segment(0, &buffer);
    eventually("the reads take a ring", || {
        client.run(read()).is_ok() && client.stats().unwrap().drives[0].ring_reads > 0
    });
    let id = job_of(&operator, std::process::id()).id;
    operator.steer_job(&id, Action::BytesPerSecond(400 << 10)).unwrap();
    let started = Instant::now();
    (0..106).for_each(|_| drop(client.run(read()).unwrap()));
    assert!(started.elapsed() >= Duration::from_millis(990), "{:?}", started.elapsed());

    // These would take 17 minutes.
    operator.steer_job(&id, Action::BytesPerSecond(1024)).unwrap();
    let source = Buffer::new(Device::Host, MIB).unwrap();
    let write =
        client.submit(Transfer::write(daemon.put("old", b"old")).segment(0, &source).mode(WriteMode::Atomic));
    eventually("the write has begun", || names_in(&daemon.directory).len() == 3);
    operator.steer_job(&id, CANCEL).unwrap();
    assert_fails(write.wait(), libc::ECANCELED, &["was cancelled by", &id[..8]]);
    assert_fails(client.run(read()), libc::ECANCELED, &["was cancelled by"]);
    assert_fails(client.open(Open::read("data:f")), libc::ECANCELED, &["was cancelled by"]);
    assert_eq!((names_in(&daemon.directory).len(), daemon.get("old")), (2, b"old".into()));
}

#[test]
fn a_priority_moves_a_transfer_that_is_already_running() {
    let (directory, _alone) = (scratch(), take_the_machine());
    ["a", "b"].iter().for_each(|name| endless_file(&directory.path().join(name)));
    let daemon = Daemon::configured(&format!(
        "[folders.slow]\npath = {:?}\nbytes_per_second = '40M'",
        directory.path()
    ));
    let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, 8 * MIB).unwrap());
    let ranges = (0..4096).map(|index| (index * 8 * MIB as u64, buffer.slice(0, 8 * MIB)));
    let urgent = Transfer::read("slow:a").segments(ranges).priority(Priority::Urgent);
    let pending = CancelOnDrop(client.submit(urgent.sharing(gpuferry_client::Sharing::Never)));
    let other = Process::start(&mut daemon.command("read slow:b"), "other");
    let (id, other_id) = (job_of(&client, std::process::id()).id, job_of(&client, other.0.id()).id);
    for (cap, share) in [("none", 0.0..0.2), ("bulk", 0.8..1.1), ("normal", 0.4..0.6), ("none", 0.0..0.2)] {
        daemon.command(&format!("job priority {id} {cap}")).succeeds();
        let what = format!("the other job gets {share:?} beside {cap}");
        eventually(&what, || share.contains(&(rate_of(&[&client], &other_id, 1.0) / 40.0)));
    }
    assert!(!pending.0.is_done());
}

#[test]
fn a_jobs_time_goes_to_what_holds_it_back() {
    require!(cuda::on_double(), cuda::NOT_DOUBLE);
    child::alone(&[("CUDA_DOUBLE_COPY_US", "20000")], || {
        let daemon = Daemon::start();
        let (client, file) = (daemon.client(), daemon.put("f", &random(1, 32 * MIB)));
        let [on_gpu, on_host] = [Device::Gpu(0), Device::Host].map(|it| Buffer::new(it, 32 * MIB).unwrap());
        client.write_from("data:g", 0, b"x").unwrap();
        let times = || job_of(&client, std::process::id()).times.unwrap();
        let assert_mostly = |index: usize, buffer: &Buffer, copier, count| {
            eventually(&format!("most time goes to stage {index} by {copier}"), || {
                let before = times();
                (0..count).for_each(|_| {
                    _ = client.run(Transfer::read(&file).segment(0, buffer).copy(copier)).unwrap()
                });
                times()
                    .combine(before, u64::saturating_sub)
                    .fractions()
                    .is_some_and(|split| split[index] > 0.7)
            })
        };
        assert_mostly(1, &on_host, Copier::Auto, 10);
        assert_mostly(2, &on_gpu, Copier::Daemon, 1);
        assert_mostly(2, &on_gpu, Copier::Client, 1);
        client.steer_job(&job_of(&client, std::process::id()).id, Action::BytesPerSecond(32 << 20)).unwrap();
        assert_mostly(0, &on_host, Copier::Auto, 1);
    });
}

#[test]
fn top_shows_pids_and_its_keys_sort_limit_restore_and_cancel() {
    require!(is_root(), NOT_ROOT);
    let daemon = Daemon::configured(&format!("operator_group = {TEAM}"));
    set_mode(&daemon.directory, 0o777);
    ["a", "b"].iter().for_each(|name| endless_file(&daemon.path(name)));
    let heavy = Process::start(&mut shell(&daemon, BOB, "exec $0 read data:a"), "zheavy");
    let light = Process::start(&mut shell(&daemon, CAROL, "exec $0 read data:b"), "light");
    let client = daemon.client();
    let [id, _] = [&heavy, &light].map(|it| job_of(&client, it.0.id()).id);
    shell(&daemon, CAROL, "$0 job limit light 4M").succeeds();

    let mut carols = Terminal::run(&shell(&daemon, CAROL, "exec $0 top"), 80);
    carols.line_with(&[">light", &light.pid(), "4.0M/s"]);
    assert!(!carols.screen().contains("zheavy"));
    carols.press("q");
    carols.finish();

    let mut top = Terminal::run(&shell(&daemon, ALICE, "exec $0 top"), 80);
    top.line_with(&["PID", "SHARE DRIVE COPY"]);
    top.line_with(&[">zheavy", &heavy.pid()]);
    top.press("ssss");
    top.line_with(&["sort (name)"]);
    top.line_with(&[">light"]);
    top.press("\x1b[Bl100\r");
    top.line_with(&["Nothing was changed", "100M"]);
    top.press("l100M");
    top.line_with(&["100M_", &id[..8]]);
    top.press("\r");
    top.line_with(&["is limited to 100M/s"]);
    eventually("most of its time is its share", || {
        let row = top.line_with(&[">zheavy", "100M/s"]);
        row.split_whitespace()
            .find_map(|it| it.strip_suffix('%')?.parse().ok())
            .is_some_and(|it: u32| it > 70)
    });
    top.press("lnone\r");
    top.line_with(&["has no limit"]);
    top.press("cnc");
    top.line_with(&["Cancel its transfers?"]);
    assert!(job_of(&client, heavy.0.id()).controls.is_none());
    top.press("y");
    heavy.assert_fails_with(&["was cancelled by user 41001"]);
    top.press("q");
    top.finish();
}

#[test]
fn top_shows_a_drives_traffic_from_outside_the_daemon() {
    require!(is_root(), "it needs to mount a loop device");
    let mount = r#"truncate -s 64M "$0/image" && mkfs.ext4 -q -E lazy_itable_init=0 "$0/image" && mount -o loop "$0/image" "$0""#;
    let daemon = Daemon::on_mount(Some(mount), |_| {});
    daemon
        .client()
        .run(Transfer::write("data:f").segment(0, &random(1, 16 * MIB).into()).mode(WriteMode::Sync))
        .unwrap();
    let top = Terminal::run(&daemon.command("top --interval 300ms"), 80);
    // The row has the name, the reads, the writes, and then the traffic from outside.
    let shows = |is_inside: bool| {
        let cells = Vec::from_iter(top.line_with(&["loop", "M"]).split_whitespace().map(|it| it != "-"));
        (cells[1], cells[3]) == (is_inside, !is_inside)
    };
    let mut dd = Command::new("dd");
    dd.arg(format!("if={}", daemon.path("f").display())).args(["of=/dev/null", "iflag=direct", "bs=1M"]);
    eventually("dd is outside", || (dd.succeeds(), shows(false)).1);
    eventually("the daemon's reads are not", || (daemon.command("read data:f").succeeds(), shows(true)).1);
}
