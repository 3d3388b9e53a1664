//! A seeded mix of everything that can happen to a cache. `GPUFERRY_TEST_SEED` and `GPUFERRY_TEST_STEPS` vary it.
//! `GPUFERRY_TEST_MOUNT=POINT:EXPORT` replaces its bindfs with a mount whose server is this host.

use std::{
    collections::BTreeMap,
    fs,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use gpuferry_client::{Buffer, Device, Open, Transfer, WriteMode};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use rustix::process::{Gid, Signal, Uid};

use super::{faults::flip_byte, versions::rewrite_secretly, *};
use crate::support::{child::alone, fuse::Fuse};
use crate::users::{BOB, set_mode};

/// Each worker has files of its own, so that it knows what they hold. They all share the daemons and the cache.
const WORKERS: u64 = 8;
const FILES: usize = 4;
const MAX_LEN: usize = BLOCK + 300_000;
const LIMIT: u64 = 20 << 20;

struct World {
    host: Host,
    daemons: [Mutex<Daemon>; 2],
    /// Where the source's server keeps its files.
    behind: PathBuf,
    seen: Mutex<BTreeMap<&'static str, u64>>,
}

struct File {
    name: String,
    bytes: Vec<u8>,
    is_public: bool,
}

struct Worker<'a> {
    world: &'a World,
    random: SmallRng,
    files: Vec<File>,
    /// Root's and Bob's client of each daemon.
    clients: [[Client; 2]; 2],
    buffer: Buffer,
}

/// A client's thread keeps the credentials of the thread that started it.
fn client_of_bob(daemon: &Daemon) -> Client {
    set_mode(daemon.socket.parent().unwrap(), 0o755);
    let options = daemon.options();
    let connect = move || {
        rustix::thread::set_thread_res_gid(None, Gid::from_raw(BOB), None).unwrap();
        rustix::thread::set_thread_res_uid(None, Uid::from_raw(BOB), None).unwrap();
        Client::connect_with(options).unwrap()
    };
    thread::spawn(connect).join().unwrap()
}

impl<'a> Worker<'a> {
    fn new(world: &'a World, seed: u64, number: u64) -> Self {
        let clients = world.daemons.each_ref().map(|daemon| {
            let daemon = daemon.lock().unwrap();
            [daemon.client(), client_of_bob(&daemon)]
        });
        let (random, buffer) =
            (SmallRng::seed_from_u64(seed * WORKERS + number), Buffer::new(Device::Host, MAX_LEN).unwrap());
        let mut worker = Self { world, random, files: Vec::new(), clients, buffer };
        for index in 0..FILES {
            let (name, bytes) = (format!("{number}-{index}"), worker.new_content());
            fs::write(world.host.source.join(&name), &bytes).unwrap();
            set_mode(world.host.source.join(&name), 0o644);
            worker.files.push(File { name, bytes, is_public: true });
        }
        worker
    }

    fn new_content(&mut self) -> Vec<u8> {
        let len = match self.random.random_range(0..30) {
            0 => self.random.random_range(BLOCK - 5000..=MAX_LEN),
            1..10 => 300_000,
            _ => self.random.random_range(1..600_000),
        };
        random(self.random.random(), len)
    }

    fn read(&mut self, index: usize) -> &'static str {
        let (file, is_bob) = (&self.files[index], self.random.random_bool(0.5));
        let (client, name) = (
            &self.clients.choose(&mut self.random).unwrap()[usize::from(is_bob)],
            format!("far:{}", file.name),
        );
        let start =
            if self.random.random_bool(0.5) { 0 } else { self.random.random_range(0..file.bytes.len()) };
        let end = if self.random.random_bool(0.5) {
            file.bytes.len()
        } else {
            self.random.random_range(start..file.bytes.len()) + 1
        };
        let (at, len) = (self.random.random_range(0..=(MAX_LEN - (end - start)).min(9)), end - start);
        self.buffer.copy_from(at, &vec![0; len]).unwrap();
        let read = |file| client.run(Transfer::read(file).segment(start as u64, self.buffer.slice(at, len)));
        let result = match self.random.random_bool(0.2) {
            true => client.open(Open::read(&name)).and_then(|handle| read(FileRef::from(&handle))),
            false => read(FileRef::from(&name)),
        };
        let mut found = vec![0; len];
        self.buffer.copy_to(at, &mut found).unwrap();
        if is_bob && !file.is_public {
            assert_fails(result, libc::EACCES, &[]);
            assert!(found.iter().all(|&byte| byte == 0), "Bob has got bytes of {name}");
            return "forbidden read";
        }
        let done = result.unwrap();
        assert_same(&found, &file.bytes[start..end]);
        if done.bytes_from_cache > 0 { "hit" } else { "miss" }
    }

    fn rewrite(&mut self, index: usize) -> &'static str {
        let (mut bytes, world) = (self.new_content(), self.world);
        let file = &mut self.files[index];
        let (path, behind) = (world.host.source.join(&file.name), world.behind.join(&file.name));
        let write = |bytes: &[u8], mode| {
            let transfer = Transfer::write(format!("far:{}", file.name))
                .mode(mode)
                .segment(0, &Buffer::from(bytes.to_vec()));
            // The commit of an atomic write is not repeated after a kill, so the test does that.
            while self.clients[0][0]
                .run(transfer.clone())
                .is_err_and(|error| [libc::ESTALE, libc::ECONNRESET].contains(&error.errno()))
            {}
        };
        let kind = self.random.random_range(0..5);
        if kind < 2 {
            bytes = random(self.random.random(), file.bytes.len());
        }
        match kind {
            0 => rewrite_secretly(&behind, &bytes),
            1 => write(&bytes, WriteMode::InPlace),
            2 => write(&bytes, WriteMode::Atomic),
            3 => fs::write(&behind, &bytes).unwrap(),
            _ => fs::write(&path, &bytes).unwrap(),
        }
        file.bytes = bytes;
        [
            "rewrite with the old mtime",
            "write in place",
            "atomic write",
            "rewrite behind the mount",
            "rewrite",
        ][kind]
    }

    /// Exchanges the names of two files.
    fn rename(&mut self, index: usize) -> &'static str {
        let other = (index + 1) % FILES;
        let [a, b] = [index, other].map(|index| self.files[index].name.clone());
        let path = |name: &str| self.world.host.source.join(name);
        for (from, to) in [(&*a, &*format!("{a}.old")), (&b, &a), (&format!("{a}.old"), &b)] {
            fs::rename(path(from), path(to)).unwrap();
        }
        (self.files[index].name, self.files[other].name) = (b, a);
        "rename"
    }

    fn step(&mut self) -> &'static str {
        let (index, host) = (self.random.random_range(0..FILES), &self.world.host);
        let (path, client) = (host.source.join(&self.files[index].name), self.clients[index % 2][0].clone());
        // An operator's command fails if its daemon is killed meanwhile, or the cache is deleted or too full.
        match self.random.random_range(0..1000) {
            0..760 => self.read(index),
            760..860 => self.rewrite(index),
            860..900 => self.rename(index),
            900..950 => {
                self.files[index].is_public ^= self.random.random_bool(0.7);
                set_mode(path, if self.files[index].is_public { 0o644 } else { 0o600 });
                "chmod"
            }
            950..965 => client.drop_from_cache(&[path]).map_or("failed command", |_| "drop"),
            965..980 => client.run(Transfer::warm(path)).map_or("failed command", |_| "warm"),
            980..993 => {
                let flipped = host
                    .blocks()
                    .choose(&mut self.random)
                    .map(|it| flip_byte(it, self.random.random_range(0..4096)));
                if matches!(flipped, Some(Ok(()))) { "damage" } else { "nothing to damage" }
            }
            993..995 => {
                let gone = host.directory(&format!("gone-{}", self.random.random::<u64>()));
                fs::rename(host.directory(["a", "b"][index % 2]), gone)
                    .map_or("nothing to delete", |()| "delete")
            }
            _ => {
                let mut daemon = self.world.daemons[index % 2].lock().unwrap();
                self.world.count("eviction", stats(&daemon.client()).evictions);
                daemon.stop(Signal::KILL);
                daemon.restart_with(|serve| host.add_to(serve));
                // A client gives up on a transfer that has outlived several daemons.
                thread::sleep(Duration::from_millis(300));
                "kill"
            }
        }
    }
}

impl World {
    fn count(&self, what: &'static str, times: u64) {
        *self.seen.lock().unwrap().entry(what).or_default() += times;
    }
}

#[test]
fn no_wrong_stale_or_forbidden_byte_is_served_and_the_limit_always_holds() {
    // Acting as another user would keep other tests' children from reading this process's files under /proc.
    alone(&[], || {
        let given = std::env::var("GPUFERRY_TEST_MOUNT").ok();
        let fuse = if given.is_none() { Fuse::with(&["--read-rate=100M"]) } else { None };
        let given =
            given.as_ref().and_then(|it| it.split_once(':')).map(|(a, b)| (Path::new(a), Path::new(b)));
        let Some((point, behind)) = given.or(fuse.as_ref().map(|it| (it.point.path(), it.backing.path())))
        else {
            return;
        };
        let (seed, steps) = (setting("SEED", 1), setting("STEPS", 10_000));
        set_mode(point, 0o755);
        let host = Host::on(point, &format!("max_bytes = {LIMIT}"));
        let (daemons, behind) = ([host.serve(), host.serve()].map(Mutex::new), behind.into());
        let world = World { daemons, host, behind, seen: Mutex::default() };
        let (world, is_over) = (&world, &AtomicBool::new(false));
        let workers = Vec::from_iter((0..WORKERS).map(|number| Worker::new(world, seed, number)));
        let fullest = thread::scope(|scope| {
            let measure = || {
                (
                    thread::sleep(Duration::from_millis(5)),
                    world.host.space_of("a").max(world.host.space_of("b")),
                )
                    .1
            };
            let monitor = scope.spawn(move || {
                std::iter::repeat_with(measure).take_while(|_| !is_over.load(Ordering::Relaxed)).max()
            });
            let run = |mut worker: Worker| (0..steps / WORKERS).for_each(|_| world.count(worker.step(), 1));
            let running = Vec::from_iter(workers.into_iter().map(|worker| scope.spawn(move || run(worker))));
            let failures = running.into_iter().filter_map(|worker| worker.join().err()).count();
            is_over.store(true, Ordering::Relaxed);
            assert_eq!(failures, 0, "seed {seed}");
            monitor.join().unwrap().unwrap()
        });
        let seen = world.seen.lock().unwrap();
        eprintln!("seed {seed}: {seen:?}; a directory took at most {fullest} of its {} bytes", LIMIT / 2);
        assert!((LIMIT * 4 / 10..=LIMIT / 2).contains(&fullest), "seed {seed}: {fullest}");
        for what in ["hit", "miss", "forbidden read", "eviction", "kill", "damage", "delete", "drop", "warm"]
        {
            assert!(seen.get(what).is_some_and(|&count| count > 0), "seed {seed} never reached: {what}");
        }
    });
}
