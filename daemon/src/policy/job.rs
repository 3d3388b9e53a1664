//! Which job a process belongs to, from the text of its `/proc/PID/cgroup`.
//!
//! Slurm gives each task a cgroup, and Kubernetes each container, beneath the cgroup of the job or the pod. That
//! common ancestor is the job. Its whole path counts, so nobody joins a job by making a cgroup of the same name.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use gpuferry_proto::{JobScheduler, ScheduledJob};

#[derive(Debug, PartialEq)]
pub struct Job {
    /// The processes with the same key have one share. Every daemon computes the same number.
    pub key: u64,
    /// The same for processes of one user in one cgroup, which are in the same container too.
    pub container: u64,
    /// What reports call it, unless the client sends a label.
    pub name: String,
    pub scheduled: Option<ScheduledJob>,
}

/// Returns a job's id, if a cgroup of this name under this parent is a job's.
type Recogniser = fn(parent: &str, name: &str) -> Option<String>;

/// Slurm comes first, since a pod that runs `slurmd` holds many users' jobs.
const SCHEDULERS: [(JobScheduler, Recogniser); 2] =
    [(JobScheduler::Slurm, slurm_job_id), (JobScheduler::Kubernetes, pod_uid)];

fn slurm_job_id(parent: &str, name: &str) -> Option<String> {
    let is_number =
        |text: &&str| (1..=20).contains(&text.len()) && text.bytes().all(|it| it.is_ascii_digit());
    // From Slurm 26.05, the name is a SLUID: an s, and 13 digits or capitals.
    let is_sluid =
        |rest: &str| rest.len() == 13 && rest.bytes().all(|it| matches!(it, b'0'..=b'9' | b'A'..=b'Z'));
    let sluid = || {
        Some(name)
            .filter(|_| parent.ends_with("slurmstepd.scope") && name.strip_prefix('s').is_some_and(is_sluid))
    };
    name.strip_prefix("job_").filter(is_number).or_else(sluid).map(String::from)
}

/// The name is `podUID` with the cgroupfs driver, and `...-podUID.slice` with systemd's, which writes the UID's
/// dashes as underscores. The parent is not checked, since a daemon in a pod of its own sees `..` there.
fn pod_uid(_parent: &str, name: &str) -> Option<String> {
    let uid = match name.strip_suffix(".slice") {
        Some(slice) => slice.rsplit_once("-pod")?.1.replace('_', "-"),
        None => name.strip_prefix("pod")?.into(),
    };
    // A static pod's UID has no dashes.
    let is_uid = matches!(uid.len(), 32 | 36) && uid.bytes().filter(u8::is_ascii_hexdigit).count() == 32;
    Some(uid).filter(|uid| is_uid && uid.bytes().all(|it| it == b'-' || it.is_ascii_hexdigit()))
}

/// The components of a cgroup's path that a scheduler can have made. Users name those under their own systemd.
/// containerd may join a pod's slice and its container's id with colons.
fn schedulers_part(path: &str) -> Vec<&str> {
    path.split(['/', ':']).take_while(|name| !name.starts_with("user@")).collect()
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

impl Job {
    /// The id by which operators list and steer it. Without a scheduler, a label divides the processes that have one
    /// share, so that cancelling a copy spares the training run that was started from the same shell.
    pub fn id(&self, label: &str) -> u64 {
        hash((self.key, if self.scheduled.is_some() { "" } else { label }))
    }

    pub fn of(uid: u32, cgroups: &[u8]) -> Self {
        let container = (u64::from(uid) << 32) | (hash(cgroups) >> 32);
        let text = String::from_utf8_lossy(cgroups);
        // Cgroup v1 has a line for each hierarchy, and Slurm uses only some of them.
        let paths = text.lines().filter_map(|line| line.splitn(3, ':').nth(2));
        let paths = Vec::from_iter(paths);
        let ancestry = Vec::from_iter(paths.iter().map(|path| schedulers_part(path)));
        for (scheduler, recognise) in SCHEDULERS {
            let mut ancestors = ancestry.iter().flat_map(|path| (2..=path.len()).map(|depth| &path[..depth]));
            let id_of = |path: &[&str]| recognise(path[path.len() - 2], path[path.len() - 1]);
            if let Some((path, id)) = ancestors.find_map(|path| Some((path, id_of(path)?))) {
                let job = ScheduledJob { scheduler: scheduler.into(), id };
                // The user is left out, since the containers of a pod may run as different users.
                return Self { key: hash(path), container, name: job.name(), scheduled: Some(job) };
            }
        }
        let last = paths.last().and_then(|path| path.rsplit('/').find(|it| !matches!(*it, "" | "..")));
        let name = last.map_or_else(|| format!("user {uid}"), |name| name.chars().take(128).collect());
        Self { key: container, container, name, scheduled: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UID: &str = "0f5d1c3e-8a47-4b6e-9c21-7d3e5a9b1f04";

    /// In each layout, `{job}` stands for a digit of the job's id, and `{task}` for what differs within a job.
    #[test]
    fn a_jobs_tasks_share_one_key_and_two_jobs_do_not() {
        let (uid, escaped) =
            (format!("{}{{job}}", &UID[..35]), format!("{}{{job}}", UID[..35].replace('-', "_")));
        let (pod, unified) = (format!("pod-{UID}"), "0::/system.slice/slurmd.service");
        for (layout, name, id) in [
            (
                "0::/system.slice/slurmstepd.scope/job_1{job}/step_{task}/user/task_{task}".into(),
                "job_14",
                "14",
            ),
            (
                "0::/system.slice/gpu7_slurmstepd.scope/job_1{job}/step_batch/user/task_{task}".into(),
                "job_14",
                "14",
            ),
            (
                "0::/system.slice/slurmstepd.scope/sEKNKTV3WPV50{job}/step_0/user/task_{task}".into(),
                "sEKNKTV3WPV504",
                "sEKNKTV3WPV504",
            ),
            (
                format!("9:blkio:/\n4:memory:/slurm/uid_7/job_1{{job}}/step_0/task_{{task}}\n{unified}\n"),
                "job_14",
                "14",
            ),
            (
                format!("0::/kubepods/pod{UID}/a/system.slice/slurmstepd.scope/job_1{{job}}/step_{{task}}"),
                "job_14",
                "14",
            ),
            (format!("3:cpu,cpuacct:/kubepods/burstable/pod{uid}/{{task}}\n0::/"), &pod, UID),
            (
                format!(
                    "5:pids:/system.slice/containerd.service/kubepods-pod{escaped}.slice:cri-containerd:{{task}}"
                ),
                &pod,
                UID,
            ),
            (format!("0::/../../../besteffort/pod{uid}/{{task}}"), &pod, UID),
            (
                format!("0::/kubepods.slice/kubepods-pod{escaped}.slice/crio-{{task}}.scope/container"),
                &pod,
                UID,
            ),
            (
                format!("0::/../../kubepods-burstable-pod{escaped}.slice/cri-containerd-{{task}}.scope"),
                &pod,
                UID,
            ),
        ] {
            let job = |uid, job, task| {
                Job::of(uid, layout.replace("{job}", job).replace("{task}", task).as_bytes())
            };
            let (first, sibling, other) = (job(7, "4", "0"), job(8, "4", "1"), job(7, "5", "0"));
            assert!(first.key == sibling.key && first.key != other.key, "{layout}");
            assert_ne!(first.container, job(7, "4", "1").container, "{layout}");
            assert_eq!((first.name.as_str(), first.scheduled.unwrap().id.as_str()), (name, id));
        }
    }

    #[test]
    fn a_cgroup_of_the_same_name_elsewhere_is_another_job() {
        let key = |path: &str| Job::of(7, format!("0::{path}/slurmstepd.scope/job_42/step_0").as_bytes()).key;
        assert_ne!(key("/system.slice"), key("/system.slice/docker-1f.scope"));
    }

    #[test]
    fn without_a_scheduler_a_job_is_a_user_and_a_cgroup() {
        for (cgroups, name) in [
            ("1:cpu:/\n0::/system.slice/train.service\n", "train.service"),
            ("0::/system.slice/slurmstepd.scope/system", "system"),
            ("0::/user.slice/user-7.slice/user@7.service/slurmstepd.scope/job_42/step_0", "step_0"),
            ("0::/sEKNKTV3WPV500", "sEKNKTV3WPV500"),
            ("0::/job_\"}x/podman", "podman"),
            ("0::/pod0f5d1c3e\"8a47-4b6e-9c21-7d3e5a9b1f04/a", "a"),
            ("0::/\n", "user 7"),
            ("0::/../..\n", "user 7"),
            ("", "user 7"),
        ] {
            let job = Job::of(7, cgroups.as_bytes());
            assert_eq!((job.name.as_str(), job.scheduled), (name, None));
            assert_ne!(job.key, Job::of(8, cgroups.as_bytes()).key);
        }
    }
}
