//! Atomic writes under a seeded mix of kills, restarts, failed flushes, renames and full disks. Every write that
//! is acknowledged must be whole, and no other file may change.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File},
    io,
    os::unix::{
        fs::{FileExt, symlink},
        process::ExitStatusExt,
    },
    path::{Path, PathBuf},
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use gpuferry_client::{Buffer, Device, Error, Handle, Open, Transfer, WriteMode, blocking::Client};
use gpuferry_os::file::temporary_boot;
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use rustix::process::Signal;
use seccompiler::SeccompAction;

use crate::support::seccomp::filter;
use crate::support::{
    child::this_program,
    daemon::{Daemon, can_mount, in_own_mounts},
    *,
};

const LARGEST: usize = 5 * MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    None,
    Kill,
    Stop,
    FailedFlush,
    DeathInFsync,
    DeathInRename,
    FullDisk,
    RenamedFile,
    SwappedDirectories,
    RetargetedLink,
}

const FAULTS: [Fault; 9] = {
    use Fault::*;
    [
        Kill,
        Stop,
        FailedFlush,
        DeathInFsync,
        DeathInRename,
        FullDisk,
        RenamedFile,
        SwappedDirectories,
        RetargetedLink,
    ]
};

/// The directories `a` and `b` are in the daemon's folder, and `c` is outside it.
struct World<'a> {
    daemon: &'a Mutex<Daemon>,
    client: Client,
    shared: Buffer,
    directories: [PathBuf; 3],
    filler: PathBuf,
    dice: SmallRng,
    /// What every file must hold, by the index of its directory and its name.
    files: BTreeMap<(usize, String), Vec<u8>>,
    has_sick_daemon: bool,
}

/// What the kernel may do when an fsync fails: it drops the data, and the next fsync succeeds.
fn drop_unflushed_data(directories: &[PathBuf]) {
    for path in directories.iter().flat_map(|it| temporaries(it)) {
        let _ = File::options().write(true).open(path).and_then(|file| file.write_at(b"dropped", 0));
    }
}

fn temporaries(directory: &Path) -> Vec<PathBuf> {
    let names = names_in(directory).into_iter().filter(|name| temporary_boot(name.as_bytes()).is_some());
    names.map(|name| directory.join(name)).collect()
}

impl World<'_> {
    fn restart(&mut self, signal: Signal, sickness: Option<(i64, SeccompAction)>) {
        let mut daemon = self.daemon.lock().unwrap();
        let engine = ["--engine=auto", "--engine=threads"].choose(&mut self.dice).unwrap();
        self.has_sick_daemon = sickness.is_some();
        // A daemon that has just died by itself may have been killed in an fsync.
        daemon.signal(signal);
        if daemon.child.wait().unwrap().signal() == Some(libc::SIGSYS) {
            drop_unflushed_data(&self.directories);
        }
        daemon.restart_with(|serve| {
            serve.arg(engine);
            sickness.into_iter().for_each(|(call, action)| filter(serve, call, action));
        });
    }

    /// `target` is the file being written, and `handle` its handle if it has one.
    fn inject(&mut self, fault: Fault, target: &(usize, String), handle: Option<&Handle>) {
        let directory = self.directories[target.0].clone();
        match fault {
            Fault::None => {}
            Fault::Kill => self.restart(Signal::KILL, None),
            Fault::Stop => self.restart(Signal::TERM, None),
            Fault::FailedFlush => {
                self.restart(Signal::KILL, Some((libc::SYS_fsync, SeccompAction::Errno(libc::EIO as u32))));
                if let Some(handle) = handle.filter(|_| self.dice.random_bool(0.7)) {
                    assert!(self.client.flush(handle).is_err());
                    drop_unflushed_data(&self.directories);
                    self.restart(Signal::KILL, None);
                }
            }
            Fault::DeathInFsync => {
                self.restart(Signal::KILL, Some((libc::SYS_fsync, SeccompAction::KillProcess)))
            }
            Fault::DeathInRename => {
                self.restart(Signal::KILL, Some((libc::SYS_renameat, SeccompAction::KillProcess)))
            }
            Fault::FullDisk => {
                let mut filler = File::options().create(true).append(true).open(&self.filler).unwrap();
                io::copy(&mut io::repeat(1), &mut filler).unwrap_err();
                let len = filler.metadata().unwrap().len();
                filler.set_len(len.saturating_sub(self.dice.random_range(0..20_000))).unwrap();
            }
            // A write by path would race with these, and could rightly go to either file.
            _ if handle.is_none() => {}
            Fault::RenamedFile => {
                if let Some(old) = self.files.remove(target) {
                    fs::rename(directory.join(&target.1), directory.join("moved")).unwrap();
                    self.files.insert((target.0, "moved".into()), old);
                }
            }
            Fault::SwappedDirectories => {
                let (cwd, [a, b, _]) = (rustix::fs::CWD, &self.directories);
                rustix::fs::renameat_with(cwd, a, cwd, b, rustix::fs::RenameFlags::EXCHANGE).unwrap();
                self.directories.swap(0, 1);
            }
            Fault::RetargetedLink => {
                let _ = fs::remove_file(directory.join("link"));
                symlink("moved", directory.join("link")).unwrap();
            }
        }
    }

    fn pick_fault(&mut self, chance: f64) -> Fault {
        if self.dice.random_bool(chance) { *FAULTS.choose(&mut self.dice).unwrap() } else { Fault::None }
    }

    /// One of the ways to name a file: by its path or its folder, directly or through a link.
    fn name_of(&mut self, (index, name): &(usize, String)) -> PathBuf {
        let (directory, mut name) = (&self.directories[*index], name.as_str());
        if self.dice.random_bool(0.3) {
            let _ = fs::remove_file(directory.join("link"));
            symlink(name, directory.join("link")).unwrap();
            name = "link";
        }
        match *index < 2 && self.dice.random() {
            true => format!("data:{}/{name}", directory.file_name().unwrap().display()).into(),
            false => directory.join(name),
        }
    }

    fn write(&mut self, target: &(usize, String), data: &[u8], faults: [Fault; 2]) -> Result<(), Error> {
        let name = self.name_of(target);
        let memory = if self.dice.random() { self.shared.clone() } else { vec![0; data.len()].into() };
        memory.copy_from(0, data).unwrap();
        let pause = Duration::from_micros(self.dice.random_range(0..1000));
        if self.dice.random_bool(0.3) {
            self.inject(faults[0], target, None);
            let whole = Transfer::write(name).segment(0, memory.slice(0, data.len())).mode(WriteMode::Atomic);
            let pending = self.client.submit(whole);
            thread::sleep(pause);
            self.inject(faults[1], target, None);
            return pending.wait().map(drop);
        }
        let expected = self.dice.random_range(0..2) * data.len() as u64;
        let handle = self.client.open(Open::write(name, WriteMode::Atomic).expected_size(expected))?;
        let middle = self.dice.random_range(0..=data.len());
        let mut halves = [(0, middle), (middle, data.len() - middle)];
        halves.rotate_left(self.dice.random_range(0..2));
        for ((at, len), fault) in halves.into_iter().zip(faults) {
            let pending =
                self.client.submit(Transfer::write(&handle).segment(at as u64, memory.slice(at, len)));
            thread::sleep(pause);
            self.inject(fault, target, Some(&handle));
            // The commit must fail by itself if this did.
            drop(pending.wait());
        }
        self.client.commit(handle)
    }

    fn on_disk(&self) -> BTreeMap<(usize, String), Vec<u8>> {
        let mut found = BTreeMap::new();
        for (index, directory) in self.directories.iter().enumerate() {
            for name in names_in(directory) {
                let is_link = name == "link" && directory.join(&name).is_symlink();
                if !is_link && temporary_boot(name.as_bytes()).is_none() {
                    found.insert((index, name.clone()), fs::read(directory.join(name)).unwrap());
                }
            }
        }
        found
    }

    fn run(&mut self, seed: u64, writes: u64) {
        let mut outcomes = BTreeMap::<Fault, [u32; 2]>::new();
        for number in 0..writes {
            let target = (self.dice.random_range(0..3), format!("f{}", self.dice.random_range(0..2)));
            let most = if self.dice.random_bool(0.01) { LARGEST } else { 60_000 };
            let data = random(self.dice.random(), self.dice.random_range(8..=most));
            // The first writes meet each fault in turn, so that a short run has them all.
            let first =
                FAULTS.repeat(6).get(number as usize).copied().unwrap_or_else(|| self.pick_fault(0.15));
            let faults = [first, self.pick_fault(if first == Fault::None { 0.05 } else { 0.4 })];
            let result = self.write(&target, &data, faults);
            let context = format!("seed {seed}, write {number} to {target:?}, {faults:?}: {result:?}");
            assert!(result.is_ok() || faults != [Fault::None; 2], "{context}");

            let found = self.on_disk();
            if result.is_ok() || found.get(&target) == Some(&data) {
                self.files.insert(target, data);
            }
            let differs = |key: &&_| found.get(*key) != self.files.get(*key);
            assert_eq!(found.keys().chain(self.files.keys()).find(differs), None, "{context}");
            for fault in faults.iter().filter(|&&it| it != Fault::None || faults == [it; 2]).take(1) {
                outcomes.entry(*fault).or_default()[usize::from(result.is_err())] += 1;
            }
            let _ = fs::remove_file(&self.filler);
            if self.has_sick_daemon {
                self.restart(Signal::KILL, None);
            }
        }
        println!("{writes} writes; acknowledged and failed, by their first fault: {outcomes:?}");
        assert!(
            [Fault::Kill, Fault::Stop].iter().all(|it| outcomes[it][0] > 0),
            "no write survived a restart"
        );
        assert!(
            [Fault::FailedFlush, Fault::DeathInFsync, Fault::FullDisk].iter().all(|it| outcomes[it][1] > 0)
        );
    }
}

/// Restarts a daemon that has died by itself, as systemd would.
fn supervise(daemon: &Mutex<Daemon>, directories: &[PathBuf], is_done: &AtomicBool) {
    while !is_done.load(Ordering::Relaxed) {
        thread::sleep(Duration::from_millis(3));
        let mut daemon = daemon.lock().unwrap();
        if daemon.child.try_wait().unwrap().is_some() {
            drop_unflushed_data(directories);
            daemon.restart();
        }
    }
}

#[test]
fn acknowledged_atomic_writes_are_whole_and_no_other_file_changes() {
    require!(can_mount(), "it needs to mount a small tmpfs");
    if env::var_os("CHILD_HAS_SMALL_DISK").is_none() {
        let disk = scratch();
        let mut child =
            in_own_mounts(r#"mount -t tmpfs -o size=64m none "$0""#, disk.path().to_str().unwrap());
        child.arg(this_program()).args(["--exact", thread::current().name().unwrap(), "--nocapture"]);
        let output = child.env("CHILD_HAS_SMALL_DISK", "1").env("GPUFERRY_TEST_DIR", disk.path()).succeeds();
        let output = String::from_utf8_lossy(&output.stdout);
        assert_mentions(&output, &["1 passed"]);
        return print!("{output}");
    }
    let (daemon, outside, seed) = (Daemon::start(), scratch(), setting("SEED", 1));
    let directories = [daemon.path("a"), daemon.path("b"), outside.path().join("c")];
    directories.iter().for_each(|directory| fs::create_dir(directory).unwrap());
    let (client, daemon, is_done) = (daemon.client(), Mutex::new(daemon), AtomicBool::new(false));
    let mut world = World {
        daemon: &daemon,
        client,
        shared: Buffer::new(Device::Host, LARGEST).unwrap(),
        directories: directories.clone(),
        filler: outside.path().join("filler"),
        dice: SmallRng::seed_from_u64(seed),
        files: BTreeMap::new(),
        has_sick_daemon: false,
    };
    thread::scope(|scope| {
        scope.spawn(|| supervise(&daemon, &directories, &is_done));
        let result = scope.spawn(|| world.run(seed, setting("WRITES", 150))).join();
        is_done.store(true, Ordering::Relaxed);
        result.unwrap();
    });

    world.restart(Signal::TERM, None);
    world.client.run(Transfer::write(directories[2].join("sweeps")).mode(WriteMode::Atomic)).unwrap();
    eventually("no temporary is left", || directories.iter().all(|it| temporaries(it).is_empty()));
}
