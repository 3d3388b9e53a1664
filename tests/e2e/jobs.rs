//! Slurm jobs and pods. The daemon is shown each client's cgroup through a mount of its own, so the host's cgroups
//! stay as they are. `tests/vm/run` uses real ones.

use std::{
    fs,
    io::Write,
    process::{Command, Stdio},
};

use crate::{
    metrics,
    observe::assert_top_shows,
    support::{daemon::Daemon, *},
};

const POD: &str = "0f5d1c3e-8a47-4b6e-9c21-7d3e5a9b1f04";

/// A client that reads for minutes, and is killed when this is dropped.
pub struct Task(std::process::Child);

impl Drop for Task {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Each task has its own file, since readers of the same bytes would share their reads.
pub fn start(daemon: &Daemon, file: usize, cgroups: &str, label: &str) -> Task {
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"read go && exec "$0" read "slow:$1""#]).arg(program()).arg(file.to_string());
    shell.env("GPUFERRY_SOCKET", &daemon.socket).env("GPUFERRY_JOB", label);
    let mut task = Task(shell.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap());
    let text = tempfile::NamedTempFile::new().unwrap();
    fs::write(&text, cgroups).unwrap();
    let mut mount = Command::new("nsenter");
    mount.args(["-m", "-t", &daemon.child.id().to_string(), "mount", "--bind"]).arg(text.path());
    mount.arg(format!("/proc/{}/cgroup", task.0.id())).succeeds();
    task.0.stdin.take().unwrap().write_all(b"\n").unwrap();
    task
}

#[test]
fn a_job_of_four_tasks_gets_one_share_and_is_shown_by_its_schedulers_id() {
    require!(is_root() && daemon::can_mount(), "it needs to mount a filesystem");
    let (directory, _alone) = (scratch(), take_the_machine());
    for file in 0..5 {
        fs::File::create(directory.path().join(file.to_string())).unwrap().set_len(64 << 30).unwrap();
    }
    let config = directory.path().join("toml");
    fs::write(&config, format!("[folders.slow]\npath = {:?}\nbytes_per_second = '300M'", directory.path()))
        .unwrap();
    let slice = format!("kubepods-burstable-pod{}.slice", POD.replace('-', "_"));

    for (cgroups, scheduler, id, title) in [
        (
            "0::/system.slice/slurmstepd.scope/job_12345678/step_0/user/task_N".into(),
            "slurm",
            "12345678",
            "job_12345678",
        ),
        (
            "4:memory:/slurm/uid_0/job_42/step_0/task_N\n0::/system.slice/slurmd.service".into(),
            "slurm",
            "42",
            "job_42",
        ),
        (
            "0::/system.slice/slurmstepd.scope/sEKNKTV3WPV500/step_N/user/task_0".into(),
            "slurm",
            "sEKNKTV3WPV500",
            "sEKNKTV3WPV500",
        ),
        (format!("0::/kubepods.slice/{slice}/cri-containerd-N.scope"), "kubernetes", POD, "pod-0f5d1c3e"),
    ] {
        let daemon =
            Daemon::on_mount(Some("true"), |serve| _ = serve.arg("--metrics=0").arg("--config").arg(&config));
        let in_task =
            |task: usize| cgroups.replace("_N", &format!("_{task}")).replace("-N", &format!("-{task}"));
        let mut tasks = Vec::from_iter((0..4).map(|task| start(&daemon, task, &in_task(task), "train")));
        tasks.push(start(&daemon, 4, "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0", ""));

        // The bytes of finished transfers come from the metrics, and those of unfinished ones from the daemon's list.
        let (address, client) = (metrics::address_of(&daemon), daemon.client());
        let moved = || {
            let (text, unfinished) =
                (metrics::get(&address, "/metrics").unwrap(), client.in_flight().unwrap().oldest);
            [(scheduler, id), ("slurm", "7")].map(|(scheduler, id)| {
                let series = format!(r#"job_transferred_bytes_total{{scheduler="{scheduler}",job_id="{id}",direction="read"}} "#);
                let finished = text.split_once(&series).map_or(0, |it| it.1.lines().next().unwrap().parse().unwrap());
                let own = unfinished.iter().filter(|it| it.scheduled_job.as_ref().is_some_and(|job| job.id == id));
                finished + own.map(|it| it.bytes).sum::<u64>()
            })
        };
        eventually("every task is reading", || client.stats().unwrap().clients == 6 && !moved().contains(&0));
        let (before, mut since) = (moved(), [0; 2]);
        eventually("they have read enough", || {
            std::thread::sleep(std::time::Duration::from_millis(50));
            let now = moved();
            since = [0, 1].map(|job| now[job].saturating_sub(before[job]));
            since[0] + since[1] > 400 << 20
        });
        let share = since[1] as f64 / (since[0] + since[1]) as f64;
        println!("beside {title}, the job of one task got {:.1}%", 100.0 * share);
        assert!((0.4..0.6).contains(&share), "{share}");

        assert_top_shows(&daemon, &[title, "job_7"]);
        let event = daemon.command(&format!("watch --json --count 1 --job {id}")).json();
        assert_eq!(event["scheduled_job"], serde_json::json!({"scheduler": scheduler, "id": id}));
        assert_eq!(event["job"], "train");
    }
}
