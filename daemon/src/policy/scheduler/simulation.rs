//! The scheduler against a simulated drive and simulated clients, on a virtual clock.

use std::{cmp::Reverse, collections::BinaryHeap, time::Duration};

use gpuferry_proto::Priority::{self, Bulk, Normal, Urgent};
use rand::{Rng, SeedableRng, rngs::StdRng};
use slab::Slab;

use super::{MAX_CHUNKS, Next, Owner, Scheduler, rates::RateLimit};
use crate::drive::Membership;
use crate::policy::BLOCK;

const MIB: u64 = 1 << 20;
const RUN: Duration = Duration::from_secs(4);
/// The first moments belong to whoever had the drive alone, and are not measured.
const SETTLED: Duration = Duration::from_millis(500);

/// Keeps `depth` transfers of `size` going, with a pause between one's end and the next.
#[derive(Clone, Copy)]
struct Client {
    owner: Owner,
    size: u64,
    depth: usize,
    pause: Duration,
    daemon: usize,
}

fn client(priority: Priority, job: u64, connection: u64, size: u64, depth: usize) -> Client {
    Client {
        owner: Owner { priority, job, connection, ..Owner::default() },
        size,
        depth,
        pause: Duration::from_micros(80),
        daemon: 0,
    }
}

#[derive(Default, Debug)]
struct Served {
    /// Of the drive's bandwidth.
    share: f64,
    slowest: Duration,
    chunks: u32,
    longest_gap: Duration,
    last: Duration,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Submit(usize),
    Finish(usize, u64),
    Wake(usize),
}

struct Transfer {
    client: usize,
    arrival: u64,
    submitted: Duration,
    unissued: u64,
    unfinished: u64,
}

fn simulate(seed: u64, bytes_per_second: f64, clients: &[Client]) -> Vec<Served> {
    simulate_with_death(seed, bytes_per_second, clients, Duration::MAX)
}

/// The drive moves one chunk at a time, in order, and reports each a little later. Daemons share a real
/// page, and each acts only on its own events. Daemon 1 stops dead at `death`.
fn simulate_with_death(seed: u64, bytes_per_second: f64, clients: &[Client], death: Duration) -> Vec<Served> {
    let mut random = StdRng::seed_from_u64(seed);
    let directory = tempfile::tempdir().unwrap();
    let members = [0; 3].map(|_| Membership::take(directory.path()).unwrap());
    let mut daemons = members
        .each_ref()
        .map(|member| (Scheduler::new(Duration::from_millis(1)), member.page("drive").unwrap(), 0, None));
    let mut events: BinaryHeap<_> = (0..clients.len())
        .flat_map(|index| std::iter::repeat_n(index, clients[index].depth))
        .map(|index| Reverse((Duration::from_micros(random.random_range(0..2000)), Event::Submit(index))))
        .collect();
    let mut served: Vec<Served> = clients.iter().map(|_| Served::default()).collect();
    let (mut transfers, mut arrivals, mut drive_free) = (Slab::<Transfer>::new(), 0, Duration::ZERO);

    while let Some(Reverse((now, event))) = events.pop() {
        let daemon = match event {
            Event::Submit(index) => clients[index].daemon,
            Event::Finish(key, _) => clients[transfers[key].client].daemon,
            Event::Wake(daemon) => daemon,
        };
        if daemon == 1 && now >= death {
            continue;
        }
        let (scheduler, peers, in_flight, alarm) = &mut daemons[daemon];
        peers.read(scheduler, now);
        match event {
            Event::Submit(index) if now < RUN => {
                let Client { owner, size, .. } = clients[index];
                arrivals += 1;
                let key = transfers.insert(Transfer {
                    client: index,
                    arrival: arrivals,
                    submitted: now,
                    unissued: size,
                    unfinished: size,
                });
                scheduler.ready(&owner, arrivals, key, now);
            }
            Event::Finish(key, bytes) => {
                let transfer = &mut transfers[key];
                let (client, tally) = (clients[transfer.client], &mut served[transfer.client]);
                scheduler.finished(&client.owner, bytes, now);
                *in_flight -= 1;
                if (SETTLED..RUN).contains(&now) {
                    tally.share += bytes as f64 / bytes_per_second / (RUN - SETTLED).as_secs_f64();
                    tally.chunks += 1;
                    (tally.longest_gap, tally.last) =
                        (tally.longest_gap.max(now - tally.last.max(SETTLED)), now);
                }
                transfer.unfinished -= bytes;
                if transfer.unfinished == 0 {
                    if (SETTLED..RUN).contains(&transfer.submitted) {
                        tally.slowest = tally.slowest.max(now - transfer.submitted);
                    }
                    let pause = client.pause.mul_f64(random.random_range(0.5..1.5));
                    events.push(Reverse((now + pause, Event::Submit(transfers.remove(key).client))));
                }
            }
            Event::Submit(_) | Event::Wake(_) => {}
        }
        loop {
            let (key, max_bytes) = match scheduler.next(now) {
                Next::Chunk { key, max_bytes } => (key, max_bytes),
                Next::Wait(until) => {
                    events.extend(
                        until.filter(|_| until != *alarm).map(|time| Reverse((time, Event::Wake(daemon)))),
                    );
                    *alarm = until;
                    peers.publish(scheduler);
                    break;
                }
            };
            let transfer = &mut transfers[key];
            let (owner, bytes) =
                (clients[transfer.client].owner, transfer.unissued.min(max_bytes).min(BLOCK));
            scheduler.issued(&owner, bytes, now);
            transfer.unissued -= bytes;
            if transfer.unissued == 0 {
                scheduler.withdraw(&owner, transfer.arrival, now);
            }
            *in_flight += 1;
            assert!(bytes > 0 && *in_flight <= 3 * MAX_CHUNKS, "seed {seed}");
            let work = Duration::from_secs_f64(
                bytes.max(16 << 10) as f64 / bytes_per_second * random.random_range(0.9..1.1),
            );
            drive_free = drive_free.max(now) + work;
            events.push(Reverse((drive_free + Duration::from_micros(100), Event::Finish(key, bytes))));
        }
    }
    assert!(transfers.is_empty() || death < RUN, "seed {seed}: work was left with nothing to wake it");
    served.iter_mut().for_each(|tally| tally.longest_gap = tally.longest_gap.max(RUN - tally.last));
    served
}

/// Runs on a slow, an ordinary and a very fast drive, each with its own seed.
fn on_every_drive(clients: &[Client], holds: impl Fn(&[Served], f64) -> bool) {
    for (seed, speed) in [(1, 0.5e9), (2, 4e9), (3, 12e9)] {
        let served = simulate(seed, speed, clients);
        assert!(holds(&served, speed), "seed {seed}, {speed} bytes a second: {served:#?}");
    }
}

fn total(served: &[Served]) -> f64 {
    served.iter().map(|tally| tally.share).sum()
}

fn are_close(a: f64, b: f64) -> bool {
    a.max(b) < 1.1 * a.min(b)
}

#[test]
fn any_priority_alone_gets_the_whole_drive() {
    for priority in [Urgent, Normal, Bulk] {
        on_every_drive(&[client(priority, 1, 1, 64 * MIB, 2)], |served, _| total(served) > 0.99);
    }
}

#[test]
fn an_urgent_reader_waits_for_a_short_queue_and_the_drive_stays_busy() {
    on_every_drive(&[client(Urgent, 1, 1, 2 * MIB, 1), client(Bulk, 2, 2, 32 * MIB, 8)], |served, speed| {
        let short = (speed / 1000.0).max(2.1e6);
        served[0].slowest.as_secs_f64() < (2.0 * short + 2.1e6) / speed && total(served) > 0.95
    });
}

#[test]
fn a_deeper_queue_buys_nothing() {
    for (size, depth) in [(2 * MIB, 1), (MIB, 2), (8 * MIB, 4)] {
        for other_job in [1, 2] {
            let clients = [client(Normal, 1, 1, size, depth), client(Normal, other_job, 2, size, 16 * depth)];
            on_every_drive(&clients, |served, speed| {
                // With its pauses, one read at a time cannot fill half of the fastest drive even when it is alone.
                let is_fair = match (depth, speed > 1e10) {
                    (1, true) => served[0].share > 0.4,
                    _ => are_close(served[0].share, served[1].share),
                };
                is_fair && total(served) > 0.95
            });
        }
    }
}

#[test]
fn a_deep_job_takes_the_share_that_a_shallow_one_cannot_fill() {
    for (size, depth) in [(2 * MIB, 1), (MIB / 4, 4)] {
        let shallow = Client { pause: Duration::from_micros(600), ..client(Normal, 1, 1, size, depth) };
        for (job, daemon) in [(1, 0), (2, 0), (2, 1)] {
            on_every_drive(
                &[shallow, through(daemon, client(Normal, job, 2, 2 * MIB, 64))],
                |served, speed| {
                    let highest_floor = (4.0 * speed / 1000.0).max(4.2e6);
                    total(served) > 0.93 && served[0].slowest.as_secs_f64() < (highest_floor + 7e6) / speed
                },
            );
        }
    }
}

#[test]
fn more_connections_buy_nothing() {
    let clients: Vec<_> = (0..17).map(|index| client(Normal, index.min(1), index, 4 * MIB, 4)).collect();
    on_every_drive(&clients, |served, _| {
        are_close(served[0].share, total(&served[1..]))
            && served[1..].iter().all(|it| are_close(it.share, served[1].share))
            && total(served) > 0.97
    });
}

#[test]
fn a_light_job_does_not_slow_a_heavy_one() {
    let paced = Client { pause: Duration::from_millis(20), ..client(Normal, 1, 1, 2 * MIB, 1) };
    for light in [client(Normal, 1, 1, 4096, 1), paced] {
        on_every_drive(&[light, client(Normal, 2, 2, 64 * MIB, 2)], |served, _| {
            total(served) > 0.95 && served[0].slowest < Duration::from_millis(15)
        });
    }
}

#[test]
fn priorities_are_in_order_and_nobody_starves() {
    let clients = [Urgent, Normal, Bulk].map(|priority| client(priority, 1, 1, 32 * MIB, 8));
    on_every_drive(&clients, |served, _| {
        served[0].share > 0.8
            && served[1].share > served[2].share
            && served[2].longest_gap < Duration::from_millis(300)
    });
}

#[test]
fn a_rate_limit_is_shared_and_holds_up_nothing_else() {
    let limited = |mut client: Client| {
        client.owner.limit = Some(RateLimit { folder: 0, bytes_per_second: 100_000_000 });
        client
    };
    let clients = [
        limited(client(Normal, 1, 1, MIB, 32)),
        limited(client(Normal, 2, 2, MIB, 2)),
        limited(client(Bulk, 3, 3, MIB, 2)),
    ];
    on_every_drive(&clients, |served, speed| {
        (0.97..1.03).contains(&(total(served) * speed / 1e8))
            && are_close(served[0].share, served[1].share)
            && served[2].longest_gap < Duration::from_millis(400)
    });
    let many: Vec<_> = (0..65).map(|index| limited(client(Normal, index.min(1), index, MIB, 2))).collect();
    on_every_drive(&many, |served, _| are_close(served[0].share, total(&served[1..])));
    // The same connection also uses a folder with no limit.
    on_every_drive(&[clients[0], client(Normal, 1, 1, 8 * MIB, 8)], |served, _| total(served) > 0.97);
}

#[test]
fn any_mix_finishes_and_serves_everyone() {
    for seed in 0..60 {
        let mut random = StdRng::seed_from_u64(seed);
        let any_client = |connection| {
            let priority = [Urgent, Normal, Bulk][random.random_range(0..3)];
            let mut client = client(
                priority,
                random.random_range(0..4),
                connection,
                4096 << random.random_range(0..13),
                random.random_range(1..20),
            );
            client.owner.limit =
                random.random_bool(0.2).then_some(RateLimit { folder: 0, bytes_per_second: 50_000_000 });
            Client { daemon: random.random_range(0..=seed as usize % 3), ..client }
        };
        let served = simulate(seed, 1e9, &Vec::from_iter((0..2 + seed / 5).map(any_client)));
        assert!(served.iter().all(|tally| tally.share > 0.0), "seed {seed}: {served:#?}");
    }
}

#[test]
fn a_crowd_shares_the_drive_in_large_chunks_unless_it_waits_for_a_rate_limit() {
    let chunk = |tally: &Served| tally.share * 4e9 * (RUN - SETTLED).as_secs_f64() / f64::from(tally.chunks);
    let mut crowd = Vec::from_iter((0..16).map(|index| client(Normal, 1, index, 32 * MIB, 2)));
    let served = simulate(1, 4e9, &crowd);
    assert!(served.iter().all(|it| are_close(it.share, 1.0 / 16.0) && chunk(it) > 1e6), "{served:#?}");

    let limit = Some(RateLimit { folder: 0, bytes_per_second: 20_000_000 });
    crowd[1..].iter_mut().for_each(|client| (client.owner.limit, client.size) = (limit, MIB));
    let served = simulate(1, 4e9, &crowd);
    assert!(served[0].share > 0.95, "{served:#?}");
}

fn through(daemon: usize, client: Client) -> Client {
    Client { daemon, ..client }
}

#[test]
fn priorities_hold_across_daemons() {
    let writers = [1, 2].map(|daemon| through(daemon, client(Bulk, daemon as u64, 2, 32 * MIB, 8)));
    on_every_drive(&[client(Urgent, 7, 1, 2 * MIB, 1), writers[0], writers[1]], |served, speed| {
        let short = (speed / 1000.0).max(2.1e6);
        served[0].slowest.as_secs_f64() < (2.0 * short + 2.1e6) / speed && total(served) > 0.95
    });
    let clients =
        [(0, Urgent), (1, Normal), (2, Bulk)].map(|(at, it)| through(at, client(it, 1, 1, 32 * MIB, 8)));
    on_every_drive(&clients, |served, _| served[0].share > 0.8 && served[1].share > served[2].share);
}

#[test]
fn neither_a_deeper_queue_nor_a_second_daemon_buys_a_job_anything() {
    let (shallow, deep) = (client(Normal, 1, 1, 2 * MIB, 2), client(Normal, 2, 2, 8 * MIB, 32));
    for clients in [&[shallow, through(1, deep)][..], &[shallow, deep, through(1, deep), through(2, deep)]] {
        for speed in [0.5e9, 4e9, 12e9] {
            // Several daemons measure the drive roughly, so about one run in ten is less even than the rest.
            let mut leads = [1, 2, 3, 4, 5].map(|seed| {
                let served = simulate(seed, speed, clients);
                assert!(total(&served) > 0.85, "seed {seed}, {speed} bytes a second: {served:#?}");
                total(&served[1..]) / served[0].share
            });
            leads.sort_by(f64::total_cmp);
            assert!(
                are_close(leads[2], 1.0) && 1.1 * leads[0] > 1.0 && leads[4] < 1.15,
                "{speed}: {leads:?}"
            );
        }
    }
}

#[test]
fn a_dead_daemons_demand_expires() {
    let clients = [client(Bulk, 1, 1, 32 * MIB, 8), through(1, client(Urgent, 2, 2, 32 * MIB, 8))];
    let share = |death| simulate_with_death(1, 50e9, &clients, death)[0].share;
    assert!(share(Duration::MAX) < 0.2 && share(SETTLED) > 0.7, "{}", share(SETTLED));
}
