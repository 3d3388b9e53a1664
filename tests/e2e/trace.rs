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
            "dcgm:4: it has 3 cells for 5 columns",
            "dcgm:5: GPUTL",
            "cut is cut short",
            "PCIe rates are faster",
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
        ("[{\"ph\":\"i\",\"ts\":1}]\n[{\"ph\":\"i\",\"ts\":2}]", "another trace follows"),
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

/// Merges one file, and returns the trace and the warnings.
fn merge_one(text: &str, flags: &str, zone: Option<&str>) -> (Trace, String) {
    let directory = scratch();
    fs::write(directory.path().join("log"), text).unwrap();
    let mut merge = merge(directory.path(), format!("log {flags}").trim_end());
    match zone {
        Some(zone) => merge.env("TZ", zone),
        None => merge.env_remove("TZ"),
    };
    let notes = String::from_utf8(merge.succeeds().stderr).unwrap();
    let warnings = notes.lines().filter(|line| !line.starts_with("Merged")).collect();
    (Trace::load(&directory.path().join("out.json")).unwrap(), warnings)
}

#[test]
fn the_same_samples_give_the_same_trace_however_nvidia_smi_prints_them() {
    let plain = [
        "#Date        Time         gpu    pwr  gtemp  mtemp  rxpci  txpci \n",
        "#YYYYMMDD    HH:MM:SS     Idx      W      C      C   MB/s   MB/s \n",
        " 20231114    22:13:20       2    250     41      -   8923     12 \n",
        " 20231114    22:13:21       2    251     42      -   8924     13 \n",
    ];
    let csv = plain.map(|line| Vec::from_iter(line.split_whitespace()).join(", ") + "\n");
    let (expected, _) = merge_one(&plain.concat(), "", Some("UTC"));
    let rates = &expected.counters()["log GPU 2/nvidia-smi/rxpci (MB/s)"];
    assert_eq!(rates, &[(START, 8923.0), (START + SECOND, 8924.0)]);
    for [names, units, first, second] in [plain.map(String::from), csv] {
        let rows = first + &second;
        for (text, flags) in [
            (format!("{names}{units}{rows}"), ""),
            (format!("{names}{rows}"), ""),
            (format!("{units}{rows}"), ""),
            (format!("{}{names}{units}{rows}", "\0".repeat(100_000)), ""),
            (rows.clone(), "--columns Date,Time,gpu,pwr,gtemp,mtemp,rxpci,txpci"),
        ] {
            let (trace, warnings) = merge_one(&text, flags, Some("UTC"));
            assert_eq!((&trace.0, &*warnings), (&expected.0, ""), "{text}");
        }
        let directory = scratch();
        fs::write(directory.path().join("log"), rows).unwrap();
        merge(directory.path(), "log").fails(1, &["line 1: no header", "--columns"]);
        merge(directory.path(), "log --columns Date,Time,gpu,pwr").fails(1, &["8 cells for 4", "--columns"]);
        merge(directory.path(), "log --columns pwr,sm").fails(2, &["every column"]);
    }
}

#[test]
fn what_a_log_does_not_say_of_its_times_is_named_until_it_is_given() {
    let times = |log: &str, flags: &str, zone| {
        let (trace, warnings) = merge_one(log, flags, zone);
        let samples = trace.counters().pop_first().unwrap().1;
        (Vec::from_iter(samples.iter().map(|(time, _)| (time - START) / SECOND)), warnings)
    };
    let (utc, midnight) = (Some("UTC"), -80_000);
    let clock = "#Time, gpu, sm\n23:59:59, 0, 1\n00:00:00, 0, 2\n";
    assert_mentions(&times(clock, "", None).1, &["no date", "--start", "no zone", "set TZ"]);
    assert_eq!(times(clock, "--start 2023-11-14", utc), (vec![6399, 6400], String::new()));

    let date = "#Date, gpu, sm\n20231114, 0, 1\n20231114, 0, 2\n";
    assert_eq!(times(date, "", utc).0, [midnight, midnight + 1]);
    assert_eq!(times(date, "--start 1700000000 --interval 5", utc), (vec![0, 5], String::new()));
    assert_mentions(&times(date, "--start 1600000000 --interval 5", utc).1, &["not dated 2020-09-13"]);

    // The hour from 01:00 comes twice on this day.
    let rows = ["01:59:59", "01:00:00", "01:59:59", "02:00:00"].map(|time| format!("20231105 {time} 0 1\n"));
    let (autumn, _) =
        times(&format!("#Date Time gpu sm\n{}", rows.concat()), "", Some("EST5EDT,M3.2.0,M11.1.0"));
    assert_eq!(Vec::from_iter(autumn.windows(2).map(|pair| pair[1] - pair[0])), [1, 3599, 1]);
}

#[test]
fn inputs_that_went_through_other_programs_keep_their_values() {
    let pasted =
        "#Entity         POWER   SMACT\nGPU 0                   0.5\n".replace("  0.5", "\u{a0} 0.5");
    let (trace, _) = merge_one(&pasted, "--start 1700000000", Some("UTC"));
    assert_eq!(trace.counters(), [("log GPU 0/03_smUtility/SMACT".into(), vec![(START, 0.5)])].into());
    for base in ["1.7e+18", "\"1700000000000000000\""] {
        let text = format!(r#"{{"baseTimeNanoseconds": {base}, "traceEvents": [{{"ph": "i", "ts": 2}}]}}"#);
        let (trace, _) = merge_one(&text, "", Some("UTC"));
        assert_eq!(trace.unix_ns(trace.of_kind("i").next().unwrap()), START + 2000);
    }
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
