//! `trace record` and `trace merge`.

use std::{collections::BTreeMap, fs, io::Write, os::unix::fs::PermissionsExt, path::Path, process::Command};

use gpuferry_client::{Buffer, Device, Transfer, WriteMode};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::{
    observe::{HOSTILE, assert_inert, looking},
    support::{daemon::Daemon, *},
};

struct Trace(Value);

impl Trace {
    fn load(path: &Path) -> Option<Self> {
        let text = fs::read_to_string(path).ok()?;
        assert_inert(&text);
        serde_json::from_str(&text).ok().map(Self)
    }

    fn of_kind(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.0["traceEvents"].as_array().unwrap().iter().filter(move |event| event["ph"] == kind)
    }

    fn unix_ns(&self, event: &Value) -> i64 {
        self.0["baseTimeNanoseconds"].as_i64().unwrap()
            + (event["ts"].as_f64().unwrap() * 1000.0).round() as i64
    }

    fn process(&self, event: &Value) -> &str {
        let names = self.of_kind("M").filter(|it| it["name"] == "process_name" && it["pid"] == event["pid"]);
        names.last().unwrap()["args"]["name"].as_str().unwrap()
    }

    /// Each track's times and values, under "process/name/key".
    fn counters(&self) -> BTreeMap<String, Vec<(i64, f64)>> {
        let mut tracks = BTreeMap::<_, Vec<_>>::new();
        for event in self.of_kind("C") {
            for (key, value) in event["args"].as_object().unwrap() {
                let track = format!("{}/{}/{key}", self.process(event), event["name"].as_str().unwrap());
                tracks.entry(track).or_default().push((self.unix_ns(event), value.as_f64().unwrap()));
            }
        }
        tracks
    }

    /// Perfetto drops a slice that partly overlaps another on its thread.
    fn assert_slices_nest(&self) {
        let span = |it: &Value| {
            (
                it["pid"].as_u64(),
                it["tid"].as_u64(),
                self.unix_ns(it),
                -(it["dur"].as_f64().unwrap() * 1000.0).round() as i64,
            )
        };
        let mut spans = Vec::from_iter(self.of_kind("X").map(span));
        spans.sort();
        for thread in spans.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)) {
            let mut open: Vec<i64> = Vec::new();
            for &(_, _, start, negative) in thread {
                open.retain(|&end| end > start);
                assert!(open.iter().all(|&end| start - negative <= end), "slices overlap");
                open.push(start - negative);
            }
        }
    }
}

#[test]
fn a_recording_has_every_transfer_in_lanes_and_is_whole_however_it_ends() {
    for signal in [Signal::INT, Signal::KILL] {
        let daemon = Daemon::configured("[folders.slow]\npath = '/dev/shm'\nbytes_per_second = '64K'");
        let mut recorder = looking(&mut daemon.command("trace record -o out.json --interval 20ms"));
        let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, 4 * MIB + 1).unwrap());
        let write = |index| {
            Transfer::write(format!("data:{HOSTILE}{index}"))
                .segment(0, buffer.slice(1, 4 * MIB))
                .mode(WriteMode::Sync)
        };
        Vec::from_iter((0..64).map(|index| client.submit(write(index))))
            .into_iter()
            .for_each(|it| drop(it.wait().unwrap()));
        let stuck = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
        let slow = client.submit(Transfer::write(stuck.path()).segment(0, &buffer));
        let count = |trace: &Trace, name: &str| {
            trace.of_kind("X").filter(|it| it["name"].as_str().unwrap().starts_with(name)).count()
        };
        let has_it_all = |trace: Trace| {
            count(&trace, "sync") == 64 && trace.counters().keys().any(|it| it.ends_with("write (MB/s)"))
        };
        eventually("it is on the drive", || {
            Trace::load(&daemon.path("out.json")).is_some_and(has_it_all)
                && client.in_flight().unwrap().count == 1
        });
        kill_process(Pid::from_child(&recorder), signal).unwrap();
        assert_eq!(recorder.wait().unwrap().success(), signal == Signal::INT);
        slow.cancel();

        let trace = Trace::load(&daemon.path("out.json")).unwrap();
        assert_eq!(
            [r#"write data:a"b\\n"#, "queued", "storage", "copy"].map(|name| count(&trace, name)),
            [64; 4]
        );
        assert_eq!(count(&trace, "write slow:"), usize::from(signal == Signal::INT));
        assert!(trace.of_kind("X").filter_map(|it| it["tid"].as_u64()).max() > Some(16));
        trace.assert_slices_nest();
        let counters = trace.counters();
        let last = |end: &str| {
            counters.iter().find(|(name, _)| name.ends_with(end)).map(|(_, values)| values.last().unwrap().1)
        };
        assert!(last("chunks in flight").is_some());
        if cuda::on_double() {
            let ends = [
                "GPU 1/NVML/kernels busy (%)",
                "GPU 0/NVML/power (W)",
                "GPU 1/NVML/power (W)",
                "PCIe in (MB/s)",
                "memory used (MiB)",
            ];
            assert_eq!(ends.map(last), [Some(41.0), Some(123.5), None, Some(2000.0), Some(1024.0)]);
        }
    }
}

#[test]
fn lines_from_dcgmi_are_stamped_as_they_arrive() {
    let daemon = Daemon::start();
    let record = || {
        let mut record = daemon.command("trace record -o out.json --dcgm");
        record.env("PATH", &daemon.directory);
        record
    };
    record().fails(1, &["cannot run dcgmi", "--dcgm"]);
    let script = "#!/bin/sh\n[ \"$1 $2\" = 'dmon -e' ] || exit\necho '#Entity GPUTL'; echo ID; echo 'GPU 0 50'; /bin/sleep 0.5; echo 'GPU 0 75'\n";
    // By another process, since a child forked here meanwhile would hold the file open for writing.
    daemon.put("script", script.as_bytes());
    Command::new("cp").args(["script", "dcgmi"]).current_dir(&daemon.directory).succeeds();
    fs::set_permissions(daemon.path("dcgmi"), fs::Permissions::from_mode(0o755)).unwrap();
    let mut recorder = looking(&mut record());
    let samples = || {
        Trace::load(&daemon.path("out.json"))?
            .counters()
            .into_iter()
            .find(|it| it.0.ends_with("DCGM GPU 0/02_gpuUtility/GPUTL"))
            .map(|it| it.1)
    };
    eventually("both lines arrive", || samples().is_some_and(|it| it.len() == 2));
    kill_process(Pid::from_child(&recorder), Signal::TERM).unwrap();
    assert!(recorder.wait().unwrap().success());
    let [(first, 0.5), (second, 0.75)] = samples().unwrap()[..] else { panic!("{:?}", samples()) };
    assert!(second > first);
}

fn merge(directory: &Path, arguments: &str) -> Command {
    let mut merge = command();
    merge
        .args(["trace", "merge", "-o", "out.json"])
        .args(arguments.split(' '))
        .current_dir(directory)
        .env("TZ", "UTC");
    merge
}

const SECOND: i64 = 1_000_000_000;
const START: i64 = 1_700_000_000 * SECOND;

#[test]
fn traces_and_logs_of_any_kind_meet_on_one_clock() {
    let directory = scratch();
    let put = |name: &str, bytes: &[u8]| fs::write(directory.path().join(name), bytes).unwrap();
    let profile = |base: i64| {
        let ts = (START - base) as f64 / 1000.0 + 0.125;
        let events = json!([
            {"ph": "X", "name": "step", "pid": 7, "tid": 7, "ts": ts, "dur": 5},
            {"ph": "s", "name": "ac2g", "id": 1, "pid": "Spans", "tid": "all", "ts": ts},
            {"ph": "M", "name": "process_name", "pid": 7, "args": {"name": "python"}},
        ]);
        json!({"traceEvents": events, "baseTimeNanoseconds": base}).to_string()
    };
    put("rank0", profile(START - 3600 * SECOND).as_bytes());
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(profile(START - 7 * SECOND).as_bytes()).unwrap();
    put("rank1", &packed.finish().unwrap());
    put(
        "cut",
        br#"[{"ph":"X","name":"step","pid":7,"tid":7,"ts":1700000000000000.125,"dur":5},{"ph":"X","na"#,
    );
    put(
        "dcgm",
        b"#Entity GPUTL FBUSD FBTTL POWER\r\nID\r\nGPU 0 50 1 4 N/A\r\nGPU 0 1 2\r\nGPU 0 \x1b[2J\x07x 3 0 70\r\n",
    );
    put("smi", b"#Date Time gpu rxpci sm\n#YYYYMMDD HH:MM:SS Idx MB/s %\n20231114 22:13:22 1 2016001 99\n");

    let output = merge(directory.path(), "rank0 rank1 cut dcgm smi").succeeds();
    let notes = String::from_utf8(output.stderr).unwrap();
    assert_mentions(
        &notes,
        &[
            "assumes a start with the earliest other input",
            "1 s between",
            "dcgm:4: it has 2 cells",
            "dcgm:5: GPUTL",
            "cut is cut short",
            "no zone",
        ],
    );
    assert_inert(&notes);
    let trace = Trace::load(&directory.path().join("out.json")).unwrap();
    let mut steps =
        Vec::from_iter(trace.of_kind("X").map(|it| (trace.process(it), trace.unix_ns(it) - START)));
    steps.sort();
    assert_eq!(steps, [("cut: process 7", 125), ("rank0: python", 125), ("rank1: python", 125)]);
    let flows = Vec::from_iter(trace.of_kind("s"));
    assert!(flows[0]["id"] != flows[1]["id"] && flows[0]["pid"] != flows[1]["pid"]);
    let (first, third) = (START + 125, START + 125 + 2 * SECOND);
    let expected = [
        ("dcgm GPU 0/02_gpuUtility/GPUTL", vec![(first, 0.5)]),
        ("dcgm GPU 0/04_memUtility/FB_USED_RATIO", vec![(first, 0.25)]),
        ("dcgm GPU 0/07_other/FBTTL", vec![(first, 4.0), (third, 0.0)]),
        ("dcgm GPU 0/07_other/FBUSD", vec![(first, 1.0), (third, 3.0)]),
        ("dcgm GPU 0/07_other/POWER", vec![(third, 70.0)]),
        ("smi GPU 1/nvidia-smi/sm (%)", vec![(START + 2 * SECOND, 99.0)]),
    ];
    assert_eq!(trace.counters(), expected.map(|(name, values)| (name.into(), values)).into());

    let before = fs::read(directory.path().join("out.json")).unwrap();
    for (text, words) in [
        ("", "no samples"),
        ("#Entity SMACT\nID\n", "only a header"),
        ("Not supported on the device(s)\n", "Not supported"),
        ("{\"model\": 1}", "no traceEvents"),
        ("[{\"ph\":\"i\",\"ts\":1},\n{\"ts\": NaN}]", "line 2"),
    ] {
        put("bad", text.as_bytes());
        merge(directory.path(), "smi bad").fails(1, &["cannot merge bad", words]);
    }
    merge(directory.path(), "out.json smi").fails(1, &["is an input too"]);
    merge(directory.path(), "smi --gpu 0").fails(1, &["adds nothing", "no samples"]);
    assert!(
        fs::read(directory.path().join("out.json")).unwrap() == before
            && names_in(directory.path()).len() == 7
    );
}

#[test]
fn a_folder_has_a_track_for_each_trainer_and_gpu_of_the_group() {
    let directory = scratch();
    fs::create_dir(directory.path().join("dcgm")).unwrap();
    let put = |name: String, text: String| fs::write(directory.path().join("dcgm").join(name), text).unwrap();
    for trainer in 0..12 {
        put(
            format!("host7.log.{trainer}"),
            format!("# Entity SMACT\n Id\nGPU 0 {trainer}\nGPU 1 {trainer}\nGPU 0 N/A\nGPU 1 0.5\n"),
        );
    }
    let tracks = |flags: &str| {
        let notes =
            merge(directory.path(), &format!("dcgm --start 2023-11-14T22:13:20Z --interval 250ms{flags}"))
                .succeeds()
                .stderr;
        assert!(!String::from_utf8(notes).unwrap().contains("assumes"));
        Trace::load(&directory.path().join("out.json")).unwrap().counters()
    };
    assert_eq!(tracks("").len(), 24);
    let track = |trainer: i32| {
        (
            format!("trainer {trainer} GPU 1/03_smUtility/SMACT"),
            vec![(START, trainer.into()), (START + SECOND / 4, 0.5)],
        )
    };
    assert_eq!(tracks(" --group-size 3 --group 3 --display_size 2 --gpu 1"), [track(9), track(10)].into());
    merge(directory.path(), "dcgm --group 2").fails(1, &["12 logs", "no group 2"]);
    put("other.03".into(), String::new());
    merge(directory.path(), "dcgm").fails(1, &["host7.log.3", "other.03", "same trainer"]);
}
