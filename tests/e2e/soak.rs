//! Many clients at once, with cancels and kills. Afterwards the daemon holds no more than before.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use gpuferry_client::{Buffer, Device, Open, Priority, Transfer, WriteMode, blocking::Client};
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

use crate::support::{
    child::{Helper, as_child, say_ready},
    daemon::Daemon,
    *,
};

const CLIENTS: usize = 64;
const FILE: usize = 6 * MIB;

/// Writes, reads and checks a file of its own until its input closes.
fn work(client: &Client, slot: &str, seed: u64) {
    let mut dice = SmallRng::seed_from_u64(seed);
    let buffer = match dice.random_range(0..4) {
        0 => vec![0; FILE].into(),
        1 if cuda::on_double() => {
            Buffer::new(Device::Gpu(dice.random_range(0..cuda::gpus().len() as u32)), FILE).unwrap()
        }
        _ => Buffer::new(Device::Host, FILE).unwrap(),
    };
    let (name, mut model) = (format!("data:{slot}"), random(seed, FILE));
    buffer.copy_from(0, &model).unwrap();
    client.run(Transfer::write(&name).segment(0, &buffer).mode(WriteMode::Atomic)).unwrap();
    let handle = client.open(Open::write(&name, WriteMode::InPlace)).unwrap();
    say_ready();
    let input = thread::spawn(|| std::io::read_to_string(std::io::stdin()));
    while !input.is_finished() {
        let most = *[100, 4096, 200_000, FILE].choose(&mut dice).unwrap();
        let len = dice.random_range(1..=most);
        let (offset, at) = (dice.random_range(0..=FILE - len), dice.random_range(0..=FILE - len));
        let priority = *[Priority::Urgent, Priority::Normal, Priority::Bulk].choose(&mut dice).unwrap();
        let on =
            |transfer: Transfer| transfer.segment(offset as u64, buffer.slice(at, len)).priority(priority);
        let mut bytes = random(dice.random(), len);
        buffer.copy_from(at, &bytes).unwrap();
        if dice.random_bool(0.3) {
            client.run(on(Transfer::write(&handle))).unwrap();
            model[offset..][..len].copy_from_slice(&bytes);
            continue;
        }
        let pending = client.submit(on(Transfer::read(&name)));
        if dice.random_bool(0.2) {
            thread::sleep(Duration::from_micros(dice.random_range(0..2000)));
            pending.cancel();
        }
        let done = pending.wait().map_or_else(
            |error| assert_fails::<()>(Err(error), libc::ECANCELED, &[]).bytes_done(),
            |done| done.bytes,
        ) as usize;
        buffer.copy_to(at, &mut bytes).unwrap();
        assert_same(&bytes[..done], &model[offset..][..done]);
    }
    client.run(Transfer::read(&name).segment(0, &buffer)).unwrap();
    assert_same(&contents(&buffer), &model);
}

/// Descriptors, mappings of clients' and GPUs' memory, and threads.
fn holdings(pid: u32) -> [usize; 3] {
    let count = |what| fs::read_dir(format!("/proc/{pid}/{what}")).unwrap().count();
    [
        count("fd"),
        fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().matches("memfd:").count(),
        count("task"),
    ]
}

#[test]
fn sixty_four_clients_leave_the_daemon_as_they_found_it() {
    if let Some((client, task)) = as_child() {
        let (slot, seed) = task.split_once(' ').unwrap();
        return work(&client, slot, seed.parse().unwrap());
    }
    let _alone = take_the_machine();
    let (daemon, seed) = (Daemon::start(), setting("SEED", 1));
    let (pid, mut dice) = (daemon.child.id(), SmallRng::seed_from_u64(seed));
    // What stays for good is loaded by now: CUDA, and the double's own thread.
    daemon.put("warm", &random(1, MIB));
    daemon.command(if cuda::on_double() { "cp warm up --device 0" } else { "cp warm up" }).succeeds();
    let is_idle = || {
        !names_in(format!("/proc/{pid}/task").as_ref()).iter().any(|thread| {
            let name = fs::read_to_string(format!("/proc/{thread}/comm")).unwrap_or_default();
            ["ferry-open", "ferry-sync", "ferry-client", "ferry-gpu", "ferry-cufile", "iou-wrk"]
                .iter()
                .any(|pool| name.starts_with(pool))
        })
    };
    eventually("the daemon is idle", is_idle);
    let (before, resident_before) = (holdings(pid), resident_kib(pid, "VmRSS"));

    let mut start = |slot: usize| Helper::start(&daemon, &format!("{slot} {}", dice.random::<u64>()));
    let mut clients: Vec<Helper> = (0..CLIENTS).map(&mut start).collect();
    clients.iter_mut().for_each(Helper::wait_until_ready);
    let (end, mut slot) = (Instant::now() + Duration::from_secs(setting("SOAK_SECONDS", 8)), CLIENTS);
    while Instant::now() < end {
        thread::sleep(Duration::from_millis(150));
        let index = slot * 37 % CLIENTS;
        assert!(clients[index].0.try_wait().unwrap().is_none(), "seed {seed}: a client failed");
        // A new file, since the killed client's last write may still be landing in its own.
        clients[index] = start(slot);
        slot += 1;
    }
    clients.into_iter().for_each(Helper::finish);
    let stats = daemon.client().stats().unwrap();

    let is_back = || {
        holdings(pid).iter().zip(before).all(|(now, before)| *now <= before)
            && resident_kib(pid, "VmRSS") < resident_before + (4 << 10)
    };
    let deadline = Instant::now() + Duration::from_secs(40);
    while !is_back() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(100));
    }
    let (transfers, kills) = (stats.traffic.iter().map(|it| it.transfers).sum::<u64>(), slot - CLIENTS);
    let report = format!(
        "{transfers} transfers, {kills} kills; {before:?} and {resident_before} KiB became {:?} and {} KiB",
        holdings(pid),
        resident_kib(pid, "VmRSS")
    );
    assert!(is_back() && transfers > 500, "seed {seed}: {report}");
    println!("{report}");
}
