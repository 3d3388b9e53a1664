//! Random transfers against a model of the file and the memory. The whole of both is compared after
//! each one, so every byte outside the asked ranges is a guard byte.

use gpuferry_client::{WriteMode, proto::Tuning};
use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed, TestRunner},
};

use crate::support::{MIB, contents, random, rig::Rig, setting};

on_every_route!(transfers_match_the_model);

const BUFFER: usize = 6 * MIB + 777;

#[derive(Debug, Clone)]
struct Step {
    /// `None` to read.
    write: Option<WriteMode>,
    /// Each as the gap before it in the file, its buffer, the gap before it there, and its length.
    segments: Vec<(usize, usize, usize, usize)>,
    /// Whether addresses are aligned as the file offsets are.
    congruent: bool,
    reversed: bool,
    tuning: Tuning,
    cached: bool,
}

fn size() -> impl Strategy<Value = usize> {
    prop_oneof![
        2 => Just(0),
        3 => 0..5000usize,
        3 => (0..20usize).prop_map(|pages| pages * 4096),
        2 => (1..400usize, 0..3usize).prop_map(|(sectors, off)| sectors * 512 + off - 1),
    ]
}

fn step() -> impl Strategy<Value = Step> {
    let gap = || prop_oneof![Just(0), size()];
    let len = prop_oneof![8 => size(), 1 => 0..5 * MIB];
    let mode =
        prop_oneof![4 => Just(WriteMode::InPlace), 1 => Just(WriteMode::Sync), 1 => Just(WriteMode::Atomic)];
    let segments = prop::collection::vec((gap(), 0..2usize, gap(), len), 0..14);
    let tuning = (
        prop::sample::select(vec![0, 0, 20 << 10, 256 << 10, 8 << 20]),
        prop::sample::select(vec![0, 1, 3, 256]),
        prop::sample::select(vec![0, 0, 2, 7, 64]),
        any::<(Option<bool>, Option<bool>)>(),
    )
        .prop_map(|(block_size, queue_depth, parallelism, (single_submit, sequential_requests))| Tuning {
            block_size,
            queue_depth,
            parallelism,
            single_submit,
            sequential_requests,
        });
    (
        prop::option::of(mode),
        segments,
        any::<bool>(),
        prop::bool::weighted(0.2),
        tuning,
        prop::bool::weighted(0.3),
    )
        .prop_map(|(write, segments, congruent, reversed, tuning, cached)| Step {
            cached,
            write,
            segments,
            congruent,
            reversed,
            tuning,
        })
}

/// Ranges that overlap neither in the file nor in memory: (file offset, buffer, buffer offset, length).
fn lay_out(step: &Step) -> Vec<(usize, usize, usize, usize)> {
    let (mut file, mut used, mut ranges) = (0, [0; 2], Vec::new());
    for &(file_gap, buffer, gap, len) in &step.segments {
        file += file_gap;
        let mut at = used[buffer] + gap;
        at += if step.congruent { file.wrapping_sub(at) % 4096 } else { 0 };
        if at + len <= BUFFER {
            ranges.push((file, buffer, at, len));
            (file, used[buffer]) = (file + len, at + len);
        }
    }
    if step.reversed {
        ranges.reverse();
    }
    ranges
}

fn transfers_match_the_model(rig: &Rig) {
    let (seed, cases) = (setting("SEED", 1), setting("CASES", 40) as u32);
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(seed),
        failure_persistence: None,
        max_shrink_iters: 40,
        ..Config::default()
    };
    let fresh = [random(1, BUFFER), random(2, BUFFER)];
    let buffers = [rig.buffer(&fresh[0]), rig.buffer(&fresh[1])];

    let file_size = prop_oneof![size(), 0..9 * MIB, 4 * MIB..9 * MIB];
    let result = TestRunner::new(config).run(
        &(file_size, prop::collection::vec(step(), 1..5)),
        |(file_size, steps)| {
            let (mut file, mut memory) = (random(3, file_size), fresh.clone());
            let name = rig.daemon.put("model", &file);
            buffers.iter().zip(&memory).for_each(|(buffer, bytes)| buffer.copy_from(0, bytes).unwrap());

            for step in steps {
                let ranges = lay_out(&step);
                let transfer = step.write.map_or(rig.read(&name), |mode| rig.write(&name).mode(mode));
                let segments = ranges
                    .iter()
                    .map(|&(offset, buffer, at, len)| (offset as u64, buffers[buffer].slice(at, len)));
                let result =
                    rig.client.run(transfer.segments(segments).tuning(step.tuning).cached(step.cached));
                let actual = [contents(&buffers[0]), contents(&buffers[1])];

                if step.write == Some(WriteMode::Atomic) {
                    file.clear();
                }
                let (mut prefix, mut past_end) = (0, false);
                for &(offset, buffer, at, len) in ranges.iter().filter(|range| range.3 > 0) {
                    let mut certain = len;
                    if step.write.is_some() {
                        file.resize(file.len().max(offset + len), 0);
                        file[offset..][..len].copy_from_slice(&memory[buffer][at..][..len]);
                    } else {
                        // After a failure, only the prefix is promised. The rest of the asked ranges may hold anything.
                        certain = if past_end { 0 } else { len.min(file.len().saturating_sub(offset)) };
                        memory[buffer][at..][..len].copy_from_slice(&actual[buffer][at..][..len]);
                        memory[buffer][at..][..certain]
                            .copy_from_slice(&file[offset.min(file.len())..][..certain]);
                    }
                    prefix += certain as u64;
                    past_end |= certain < len;
                }

                let outcome = result
                    .as_ref()
                    .map(|done| done.bytes)
                    .map_err(|error| (error.errno(), error.bytes_done()));
                prop_assert_eq!(
                    outcome,
                    if past_end { Err((libc::ENODATA, prefix)) } else { Ok(prefix) },
                    "{:?}",
                    result
                );
                prop_assert!(result.as_ref().map_or(true, |done| prefix == 0 || done.route == rig.route()));
                prop_assert!(actual == memory, "wrong bytes in memory");
                prop_assert!(rig.daemon.get("model") == file, "wrong bytes in the file");
            }
            Ok(())
        },
    );
    result.unwrap_or_else(|failure| panic!("with GPUFERRY_TEST_SEED={seed}: {failure}"));
}
