//! End-to-end tests: the shipped binary in its own process, real files, and whichever CUDA driver the
//! loader finds. `tests/run` supplies the double.

#[macro_use]
mod support;

mod bench;
mod cache;
mod client;
mod commands;
mod copy;
mod copy_parity;
mod doctor;
mod drives;
mod faults;
mod gpu;
mod jobs;
mod limits;
mod metrics;
mod mixed_faults;
mod model;
mod mounts;
mod observe;
mod old_kernels;
mod paths;
mod placement;
mod protocol;
mod restarts;
mod rings;
mod run;
mod sandbox;
mod serve;
mod sharing;
mod soak;
mod steering;
mod stuck;
mod systemd;
mod trace;
mod transfers;
mod tune;
mod users;
mod write_modes;
